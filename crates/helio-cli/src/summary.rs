//! A few lines about a run, for people.

use std::io::{self, Write};

use helio::{Buffer, ElementKind, ElementType, Signature};

const SHOWN_RESULTS: usize = 10;
const SHOWN_ELEMENTS: usize = 6;

pub(crate) fn write(out: &mut impl Write, run_ms: &[f64], signature: &Signature, results: &[Buffer]) -> io::Result<()> {
    let mut sorted = run_ms.to_vec();
    sorted.sort_by(f64::total_cmp);
    match sorted[..] {
        [] => {}
        [only] => writeln!(out, "  run: {only:.3} ms")?,
        [best, ..] => {
            writeln!(out, "  run: median {:.3} ms, best {best:.3} ms of {}", sorted[sorted.len() / 2], sorted.len())?
        }
    }
    for (position, result) in results.iter().enumerate().take(SHOWN_RESULTS) {
        let element_type = result.shape().element_type();
        let elements = result.as_bytes().chunks(element_type.size_bytes());
        let more = if elements.len() > SHOWN_ELEMENTS { ", ..." } else { "" };
        let shown: Vec<_> = elements.take(SHOWN_ELEMENTS).map(|bytes| element(element_type, bytes)).collect();
        let name = signature.result_name(position).map(|name| format!("  ({})", helio::printable(name)));
        writeln!(
            out,
            "  result {position}: {} {{{}{more}}}{}",
            result.shape(),
            shown.join(", "),
            name.unwrap_or_default()
        )?;
    }
    if results.len() > SHOWN_RESULTS {
        writeln!(out, "  and {} more results", results.len() - SHOWN_RESULTS)?;
    }
    Ok(())
}

fn element(element_type: ElementType, bytes: &[u8]) -> String {
    let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match element_type.kind() {
        ElementKind::Pred => (bits != 0).to_string(),
        ElementKind::Unsigned => bits.to_string(),
        ElementKind::Signed => ((bits << (64 - element_type.bits())) as i64 >> (64 - element_type.bits())).to_string(),
        ElementKind::Float if element_type == ElementType::F64 => format!("{:?}", f64::from_bits(bits)),
        ElementKind::Float => format!("{:?}", element_type.bits_to_f64(bits) as f32),
        ElementKind::Complex => {
            let (real, imaginary) = bytes.split_at(bytes.len() / 2);
            format!("({}, {})", element(element_type.real_type(), real), element(element_type.real_type(), imaginary))
        }
    }
}
