//! Small collectives are combined, and collectives run while other work goes on.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use helio::{Buffer, Call, Client, Cluster, CompileOptions, ExecuteOptions, Platform};

use crate::collectives::{Failure, assert_all_ways_agree};
use crate::support::{Random, dumped, numbers, parse};

const SUM: &str = "sum { a = s32[] parameter(0)  b = s32[] parameter(1)  c = s32[] add(a, b) }";

fn exchange_count(text: &str) -> usize {
    dumped(text, "thunks.txt").matches("pattern:").count()
}

#[test]
fn small_independent_collectives_share_an_exchange() {
    let module = |body: &str| {
        format!(
            "HloModule m, replica_count=4  {SUM}
            ENTRY main {{ x = s32[4,3] parameter(0)  y = s32[4000] parameter(1)  z = s32[40000] parameter(2)  {body} }}"
        )
    };
    let reduce = |a: &str, b: &str| format!("p = all-reduce({a}), to_apply=sum  q = all-reduce({b}), to_apply=sum");
    let shift = "source_target_pairs={{0,1},{1,2}}";
    for (body, count) in [
        (reduce("x", "negate(x)"), 1),
        (reduce("y", "negate(y)"), 2),
        (reduce("x", "y"), 3),
        (reduce("z", "negate(z)"), 4),
        (reduce("x", "p"), 2),
        (reduce("x", "x") + ", replica_groups={{0,1},{2,3}}", 2),
        ("p = all-reduce(x), to_apply=sum  q = s32[4,12] all-gather(x), dimensions={1}".to_owned(), 1),
        (format!("p = collective-permute(x), {shift}  q = collective-permute(y), {shift}"), 1),
    ] {
        let text = module(&format!("{body}  all = tuple(p, q)"));
        assert_eq!(exchange_count(&text), count, "{body}");
        assert_all_ways_agree(&text, 4);
    }
}

/// Only one branch could combine its two all-reduces, and the other's would then not match.
#[test]
fn collectives_in_branches_are_not_combined() {
    let text = format!(
        "HloModule m, replica_count=2  {SUM}
        apart {{ x = s32[] parameter(0)  y = all-reduce(x), to_apply=sum  z = all-reduce(x), to_apply=sum  w = add(y, z) }}
        chained {{ x = s32[] parameter(0)  y = all-reduce(x), to_apply=sum  z = all-reduce(y), to_apply=sum }}
        ENTRY main {{ x = s32[] parameter(0)  id = s32[] convert(u32[] replica-id())
            y = s32[] conditional(id, x, x), branch_computations={{apart, chained}} }}"
    );
    assert_all_ways_agree(&text, 2);
}

/// Device 1 does not start until device 0 has done the work that follows its all-gather.
#[test]
fn a_device_computes_while_its_collective_waits_for_another() {
    let text = "HloModule m, replica_count=2
        ENTRY main {
          x = f32[1] parameter(0)
          all = f32[2] all-gather(x), dimensions={0}
          used = f32[2] negate(all)
          other = f32[1] custom-call(x), custom_call_target=\"work\"
          both = tuple(used, other)
        }";
    let (mut client, (has_worked, worked)) = (Client::cpu(), mpsc::channel());
    client.custom_calls_mut().register("work", Platform::Cpu, move |_: &mut Call<'_>| Ok(has_worked.send(())?));
    let (executable, worked) = (client.compile(parse(text), &CompileOptions::default()).unwrap(), Mutex::new(worked));
    let results = Cluster::local(Cluster::DEFAULT_TIMEOUT).run(2, vec![1f32, 2.0], |device, x| {
        if device.device() == 1 {
            worked.lock().unwrap().recv_timeout(Duration::from_secs(120))?;
        }
        let options = device.options(ExecuteOptions::default());
        Ok::<_, Failure>(numbers(&executable.execute(vec![Buffer::from_slice(&[1], &[x])?.into()], &options)?[0]))
    });
    assert_eq!(results.unwrap(), [[-1.0, -2.0]; 2]);
}

/// A loop whose body applies each of `steps` to two of the values so far, and passes three of them on.
fn random_loop(length: usize, steps: &[(usize, [usize; 2])], passed: [usize; 3]) -> String {
    let (array, part) = (format!("s32[{length}]"), length / 3);
    let state = format!("(s32[], {array}, {array}, {array})");
    let mut body = (0..3).map(|at| format!("v{at} = get-tuple-element(s), index={}\n", at + 1)).collect::<String>();
    for (at, &(op, operands)) in (3..).zip(steps) {
        let [a, b] = operands.map(|operand| format!("v{}", operand % at));
        body += &match op {
            0 => format!("v{at} = all-reduce({a}), to_apply=sum"),
            1 => format!("v{at} = collective-permute({a}), source_target_pairs={{{{0,1}},{{1,2}},{{2,0}}}}"),
            2 => format!("v{at} = all-to-all({a}), dimensions={{0}}"),
            3 => {
                format!("p{at} = slice({a}), slice={{[0:{part}]}}  v{at} = {array} all-gather(p{at}), dimensions={{0}}")
            }
            4 => format!("p{at} = slice({b}), slice={{[1:3]}}  v{at} = dynamic-update-slice({a}, p{at}, i)"),
            5 => format!("v{at} = reverse({a}), dimensions={{0}}"),
            _ => format!("v{at} = subtract({a}, {b})"),
        };
        body.push('\n');
    }
    let [a, b, c] = passed.map(|value| value % (3 + steps.len()));
    format!(
        "HloModule m, replica_count=3  {SUM}
        test {{ s = {state} parameter(0)  i = get-tuple-element(s), index=0  n = s32[] constant(7)  c = compare(i, n), direction=LT }}
        body {{ s = {state} parameter(0)  i = get-tuple-element(s), index=0  one = s32[] constant(1)
            {body} next = tuple(add(i, one), v{a}, v{b}, v{c}) }}
        ENTRY main {{ i = s32[] constant(0)  x = {array} parameter(0)  y = {array} parameter(1)  z = {array} parameter(2)
            last = {state} while(tuple(i, x, y, z)), condition=test, body=body }}"
    )
}

#[test]
fn combining_and_overlapping_change_no_result() {
    let mut random = Random::new(18);
    let mut below = |limit: usize| random.between(0, limit as i64 - 1) as usize;
    for length in [6, 96, 4200].repeat(8) {
        let steps: Vec<_> = (0..4 + below(12)).map(|_| (below(8), [below(64), below(64)])).collect();
        assert_all_ways_agree(&random_loop(length, &steps, [below(64), below(64), below(64)]), 3);
    }
}
