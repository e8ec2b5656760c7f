//! A rank that outlives its timeout, which the command never does. So the ranks run this test's own binary.

use std::path::Path;
use std::time::Duration;
use std::{env, fs, thread};

use helio::{Buffer, BufferView, Client, Cluster, CompileOptions, ExecuteOptions, Module};

use super::launch;
use crate::Folder;

type Failure = Box<dyn std::error::Error + Send + Sync>;

const NAME: &str = "launched::late_peer::a_late_rank_never_receives_what_the_sender_wrote_after_its_timeout";
const LENGTH: usize = 1 << 18;

fn await_file(name: &str) {
    while !Path::new(name).exists() {
        thread::sleep(Duration::from_millis(10));
    }
}

/// Rank 0 gives up on a send, and overwrites its array. Only then does rank 1 come to receive it.
fn be_a_rank() {
    let text = format!(
        "HloModule m, replica_count=2
        ENTRY e {{ x = f32[{LENGTH}] parameter(0)  y = collective-permute(x), source_target_pairs={{{{0,1}}}} }}"
    );
    let executable = Client::cpu().compile(Module::from_text(&text).unwrap(), &CompileOptions::default()).unwrap();
    fs::write(format!("compiled_{}", env::var("PMIX_RANK").unwrap()), "").unwrap();
    ["compiled_0", "compiled_1"].into_iter().for_each(await_file);
    let cluster = Cluster::from_launcher(Duration::from_secs(5)).unwrap();
    let outcome = cluster.run(2, vec![vec![1f32; LENGTH]], |device, mut own| -> Result<Vec<Buffer>, Failure> {
        let options = device.options(ExecuteOptions::default());
        let execute =
            |own: &[f32]| executable.execute(vec![(&BufferView::from_slice(&[LENGTH], own)?).into()], &options);
        if device.device() == 1 {
            await_file("overwritten");
            let received = execute(&own)?;
            assert!(received[0].as_slice::<f32>()? == own);
            return Ok(received);
        }
        let outcome = execute(&own);
        own.fill(7.0);
        fs::write("overwritten", "")?;
        await_file("1.status");
        Ok(outcome?)
    });
    let error = outcome.unwrap_err().to_string();
    assert!(error.ends_with("y: no answer from device 1 (rank 1) within 5s"), "{error}");
}

#[test]
fn a_late_rank_never_receives_what_the_sender_wrote_after_its_timeout() {
    if env::var_os("IS_A_RANK").is_some() {
        return be_a_rank();
    }
    let (folder, binary) = (Folder::with(&[]), env::current_exe().unwrap());
    let ranks = launch(&folder, &[format!("IS_A_RANK=1 '{}' --exact {NAME} >&2", binary.display()).as_str(); 2]);
    assert!(ranks.iter().all(|(status, log)| *status == 0 && log.contains("1 passed")), "{ranks:?}");
}
