//! The CSV file in which XLA's runner collects times.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::{Cluster, Error};

const FIRST_COLUMN: &str = "Datetime";

/// One row of mean run times, with a column for each file.
#[derive(Clone, Debug, Default)]
pub struct ProfileTable {
    means_ms: BTreeMap<String, f64>,
}

impl ProfileTable {
    /// The first of several repeats is left out, as a warm-up.
    pub fn add(&mut self, file: &Path, run_times: &[Duration]) {
        let counted = &run_times[usize::from(run_times.len() > 1)..];
        if !counted.is_empty() {
            let mean_ms = counted.iter().sum::<Duration>().as_secs_f64() * 1e3 / counted.len() as f64;
            self.means_ms.insert(file.display().to_string(), mean_ms);
        }
    }

    /// Appends the row, dated in UTC, to `<stem>.csv`, or to `<stem>_<rank>.csv` if there are several ranks. A header comes
    /// first unless the last one in the file is the same. With no times, nothing is written.
    pub fn append_to(&self, stem: &Path, cluster: &Cluster) -> Result<(), Error> {
        if self.means_ms.is_empty() {
            return Ok(());
        }
        let mut path = stem.as_os_str().to_owned();
        path.push(if cluster.size() > 1 { format!("_{}.csv", cluster.rank()) } else { ".csv".to_owned() });
        let append = || -> io::Result<()> {
            let mut file = OpenOptions::new().create(true).read(true).append(true).open(&path)?;
            let (known, header) = (io::read_to_string(&file)?, self.header());
            let is_current = known.rfind(FIRST_COLUMN).is_some_and(|last| known[last..].starts_with(&header));
            let header = if is_current { String::new() } else { header };
            // In one write, so that the rows of concurrent runs do not mix.
            file.write_all((header + &self.row(SystemTime::now())).as_bytes())
        };
        append().map_err(|cause| Error::of_file("write", Path::new(&path), cause))
    }

    /// The files are named without the folders that they all share.
    fn header(&self) -> String {
        let first = self.means_ms.keys().next().map_or("", String::as_str);
        let mut folders = first.rmatch_indices('/').map(|(slash, _)| &first[..=slash]);
        let shared = folders.find(|folder| self.means_ms.keys().all(|file| file.starts_with(*folder))).unwrap_or("");
        let cells = self.means_ms.keys().map(|file| text_cell(&file[shared.len()..]));
        cells.fold(FIRST_COLUMN.to_owned(), |header, cell| header + "," + &cell) + "\n"
    }

    fn row(&self, now: SystemTime) -> String {
        let date = humantime::format_rfc3339_seconds(now).to_string().replace('T', " ").replace('Z', "");
        self.means_ms.values().fold(date, |row, &mean_ms| format!("{row}, {}ms", four_digits(mean_ms))) + "\n"
    }
}

/// A cell that a spreadsheet shows as text. An apostrophe keeps it from being run as a formula. Semicolons and tabs are
/// quoted as commas are, because some spreadsheets split cells at them.
fn text_cell(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']);
    let text = if is_formula { format!("'{text}") } else { text.to_owned() };
    if text.contains([',', ';', '\t', '"', '\n', '\r']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}

/// C's `%.4g`.
fn four_digits(value: f64) -> String {
    let scientific = format!("{value:.3e}");
    let (mantissa, exponent) = scientific.split_once('e').expect("a time is finite");
    let [rounded, mantissa] = [scientific.as_str(), mantissa].map(|text| text.parse::<f64>().expect("it is a number"));
    match exponent.parse::<i32>().expect("it is an integer") {
        -4..=3 => rounded.to_string(),
        exponent => format!("{mantissa}e{exponent:+03}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_spelled_as_printf_does() {
        let spelled = [0.0, 0.00001234, 0.0001, 1.5, 12.3456, 1000.0, 9999.6, 123456.0].map(four_digits);
        assert_eq!(spelled, ["0", "1.234e-05", "0.0001", "1.5", "12.35", "1000", "1e+04", "1.235e+05"]);
    }

    #[test]
    fn no_name_becomes_a_formula() {
        let cells = ["=cmd|x.hlo", "+a", "-a", "@a", " =a", "\ta", "a;=b", "a-b=c"].map(text_cell);
        assert_eq!(cells, ["'=cmd|x.hlo", "'+a", "'-a", "'@a", "' =a", "\"'\ta\"", "\"a;=b\"", "a-b=c"]);
    }

    #[test]
    fn other_files_get_a_header_of_their_own() {
        let folder = tempfile::tempdir().unwrap();
        for file in ["a", "a", "b"] {
            let mut table = ProfileTable::default();
            table.add(Path::new(file), &[Duration::from_millis(1)]);
            table.append_to(&folder.path().join("times"), &Cluster::local(Duration::MAX)).unwrap();
        }
        let text = std::fs::read_to_string(folder.path().join("times.csv")).unwrap();
        let last_cells: Vec<_> = text.lines().map(|line| line.rsplit(',').next().unwrap()).collect();
        assert_eq!(last_cells, ["a", " 1ms", " 1ms", "b", " 1ms"]);
    }

    #[test]
    fn columns_are_sorted_and_quoted_and_leave_out_the_warm_up() {
        let mut table = ProfileTable::default();
        table.add(Path::new("dump/mb/x.hlo"), &[900, 2, 3].map(Duration::from_millis));
        table.add(Path::new("dump/ma,\"1\".hlo"), &[Duration::from_micros(250)]);
        assert_eq!(table.header(), "Datetime,\"ma,\"\"1\"\".hlo\",mb/x.hlo\n");
        let row = table.row(SystemTime::UNIX_EPOCH + Duration::from_secs(86_461));
        assert_eq!(row, "1970-01-02 00:01:01, 0.25ms, 2.5ms\n");
    }
}
