//! Small programs whose copies and memory are known. Every plan has also passed the checker.

use buffer_plan::{Dataflow, Home, Region, Reuse, Step, StepKind, ValueId, Write, plan};

const SIZE_BYTES: usize = 1024;

struct Program {
    dataflow: Dataflow,
    steps: Vec<Step<&'static str>>,
}

impl Program {
    fn new(home: Home) -> (Self, ValueId) {
        let mut dataflow = Dataflow::default();
        let input = dataflow.add_input(SIZE_BYTES, home);
        (Self { dataflow, steps: Vec::new() }, input)
    }

    fn value(&mut self) -> ValueId {
        self.dataflow.add_value(SIZE_BYTES)
    }

    fn op(&mut self, name: &'static str, reads: &[ValueId], updates: Option<ValueId>) -> ValueId {
        let value = self.value();
        self.steps.push(Step::operation(name.into(), name, reads.to_vec(), vec![Write::new(value, updates)], false));
        value
    }

    fn exchange(&mut self, name: &'static str, input: ValueId) -> ValueId {
        let value = self.value();
        let mut step = Step::operation(name.into(), name, vec![input], vec![Write::new(value, None)], true);
        step.make_asynchronous();
        self.steps.push(step);
        value
    }

    /// The planned steps by name, and the temporary memory in arrays.
    fn plan(self, results: &[ValueId], reuse: Reuse) -> (String, usize) {
        let (steps, placement) =
            plan(self.dataflow, Region { steps: self.steps, results: results.to_vec() }, reuse).unwrap();
        (names(&steps), placement.temp_bytes() / SIZE_BYTES)
    }
}

fn names(steps: &[Step<&'static str>]) -> String {
    let name = |step: &Step<&'static str>| match &step.kind {
        StepKind::Operation(name) => (*name).to_owned(),
        StepKind::Copy { .. } => "copy".to_owned(),
        _ => step.regions().iter().map(|region| format!("[{}]", names(&region.steps))).collect(),
    };
    let with_awaits = |step: &Step<&'static str>| name(step) + &" await".repeat(step.awaited().count());
    steps.iter().map(with_awaits).collect::<Vec<_>>().join(" ")
}

fn empty(results: &[ValueId]) -> Region<&'static str> {
    Region { steps: Vec::new(), results: results.to_vec() }
}

#[test]
fn a_chain_takes_turns_in_two_buffers_unless_reuse_is_off() {
    for (reuse, arrays) in [(Reuse::Memory, 2), (Reuse::Nothing, 5)] {
        let (mut program, input) = Program::new(Home::Parameter(0));
        let last = (0..6).fold(input, |value, _| program.op("op", &[value], None));
        assert_eq!(program.plan(&[last], reuse), ("op op op op op op".to_owned(), arrays));
    }
}

#[test]
fn only_a_donated_argument_is_updated_in_place() {
    for (home, steps) in [(Home::Result(0), "update"), (Home::Parameter(0), "copy update")] {
        let (mut program, input) = Program::new(home);
        let updated = program.op("update", &[], Some(input));
        assert_eq!(program.plan(&[updated], Reuse::Memory), (steps.to_owned(), 0));
    }
}

#[test]
fn a_reader_runs_before_the_update() {
    let (mut program, input) = Program::new(Home::Result(0));
    let results = [program.op("update", &[], Some(input)), program.op("read", &[input], None)];
    assert_eq!(program.plan(&results, Reuse::Memory), ("read update".to_owned(), 0));
}

#[test]
fn a_loop_that_swaps_its_variables_goes_through_a_third_buffer() {
    let (mut program, input) = Program::new(Home::Parameter(0));
    let initial = [program.op("a", &[], None), program.op("b", &[], None)];
    let [x, y, last_x, last_y] = [(); 4].map(|()| program.value());
    let writes = vec![Write::new(last_x, Some(initial[0])), Write::new(last_y, Some(initial[1]))];
    program.steps.push(Step::repeat("while".into(), vec![x, y], [empty(&[input]), empty(&[y, x])], None, writes));
    assert_eq!(program.plan(&[last_x, last_y], Reuse::Memory), ("a b [][copy copy copy]".to_owned(), 1));
}

#[test]
fn a_conditional_passes_a_dying_value_through() {
    let (mut program, selector) = Program::new(Home::Parameter(0));
    let (array, updated, result) = (program.op("make", &[], None), program.value(), program.value());
    let update = Step::operation("update".into(), "update", Vec::new(), vec![Write::new(updated, Some(array))], false);
    let branches = vec![empty(&[array]), Region { steps: vec![update], results: vec![updated] }];
    program.steps.push(Step::conditional("conditional".into(), selector, branches, &[result]));
    let used = program.op("use", &[result], None);
    assert_eq!(program.plan(&[used], Reuse::Memory), ("make [][update] use".to_owned(), 1));
}

#[test]
fn an_exchange_overlaps_independent_steps_and_keeps_its_memory() {
    let (mut program, input) = Program::new(Home::Parameter(0));
    let sent = program.op("make", &[input], None);
    let received = program.exchange("send", sent);
    let used = program.op("use", &[received], None);
    let other = (0..2).fold(input, |value, _| program.op("other", &[value], None));
    assert_eq!(program.plan(&[used, other], Reuse::Memory), ("make send other other await use".to_owned(), 3));
}

#[test]
fn only_the_next_layer_is_gathered_ahead() {
    let (mut program, input) = Program::new(Home::Parameter(0));
    let last = (0..4).fold(input, |value, _| {
        let weights = program.exchange("gather", input);
        program.op("layer", &[value, weights], None)
    });
    let (steps, arrays) = program.plan(&[last], Reuse::Memory);
    assert_eq!(steps, "gather gather await layer gather await layer gather await layer await layer");
    assert_eq!(arrays, 4);
}

#[test]
fn an_exchange_ends_before_its_input_is_updated() {
    let (mut program, input) = Program::new(Home::Result(0));
    let received = program.exchange("send", input);
    let results = [program.op("update", &[], Some(input)), received];
    assert_eq!(program.plan(&results, Reuse::Memory), ("send update".to_owned(), 0));
}
