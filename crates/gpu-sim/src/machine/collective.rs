//! Shuffles, votes and other instructions in which the lanes of a warp exchange values.

use super::LaneFault;
use super::warp::{Warp, write_row};
use crate::fault::Cause;
use crate::kernel::{Collective, CollectiveKind, Lanes, Row, Shuffle, WARP_SIZE, true_lanes};
use crate::ptx::Type;

/// The lanes that those of `mask` still wait for. Nothing waits for a lane that has exited.
pub(super) fn awaited(warp: &Warp, collective: &Collective, mask: u32) -> u32 {
    let members = &warp.rows[collective.members];
    Lanes(mask).fold(0_u32, |all, lane| all | members[lane] as u32) & warp.live & !mask
}

pub(super) fn execute(warp: &mut Warp, collective: &Collective, mask: u32) -> Result<(), LaneFault> {
    if let CollectiveKind::MatrixProduct(product) = &collective.kind {
        if mask != u32::MAX {
            return Err((mask.trailing_zeros() as usize, Cause::AbsentLanes { lanes: !mask }));
        }
        super::matrix::execute(&mut warp.rows, product);
        return Ok(());
    }
    let [a, b, c] = collective.operands.map(|row| &warp.rows[row]);
    let (mut results, mut predicates): (Row, Row) = ([0; WARP_SIZE], [0; WARP_SIZE]);
    for lane in Lanes(mask) {
        let members = warp.rows[collective.members][lane] as u32 & mask;
        if members & (1 << lane) == 0 {
            return Err((lane, Cause::NotAMember));
        }
        let votes = || true_lanes(a) & members;
        let equal_lanes = |element: Type| {
            let width = element.width();
            let equal = Lanes(members).filter(|&other| width.rank(a[other]) == width.rank(a[lane]));
            equal.fold(0_u32, |lanes, other| lanes | (1 << other))
        };
        results[lane] = match &collective.kind {
            CollectiveKind::Shuffle(shuffle) => {
                let source = source_lane(*shuffle, lane, b[lane], c[lane]);
                predicates[lane] = u64::from(source.is_some());
                let source = source.unwrap_or(lane);
                if members & (1 << source) == 0 {
                    return Err((lane, Cause::AbsentLanes { lanes: 1 << source }));
                }
                a[source]
            }
            CollectiveKind::All => u64::from(votes() == members),
            CollectiveKind::Any => u64::from(votes() != 0),
            CollectiveKind::Uniform => u64::from(votes() == 0 || votes() == members),
            CollectiveKind::Ballot => u64::from(votes()),
            CollectiveKind::MatchAny(element) => u64::from(equal_lanes(*element)),
            CollectiveKind::MatchAll(element) => {
                predicates[lane] = u64::from(equal_lanes(*element) == members);
                predicates[lane] * u64::from(members)
            }
            CollectiveKind::Reduce(combine) => {
                Lanes(members).map(|other| a[other]).reduce(|total, value| combine(total, value, 0)).unwrap_or(0)
            }
            CollectiveKind::Sync | CollectiveKind::MatrixProduct(_) => 0,
        };
    }
    write_row(&mut warp.rows[collective.result], &results, mask);
    write_row(&mut warp.rows[collective.predicate_result], &predicates, mask);
    Ok(())
}

/// `None` if the source is outside the lane's segment. `bounds` holds the clamp, and above it the segment's mask.
fn source_lane(shuffle: Shuffle, lane: usize, operand: u64, bounds: u64) -> Option<usize> {
    let (operand, clamp, segment) = (operand as usize & 31, bounds as usize & 31, (bounds as usize >> 8) & 31);
    let limit = (lane & segment) | (clamp & !segment);
    let source = match shuffle {
        Shuffle::Up => return lane.checked_sub(operand).filter(|&source| source >= limit),
        Shuffle::Down => lane + operand,
        Shuffle::Butterfly => lane ^ operand,
        Shuffle::Index => (lane & segment) | (operand & !segment),
    };
    (source <= limit).then_some(source)
}
