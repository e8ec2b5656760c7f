//! CUPTI's range profiler, over the simulator's counters. A pass reads four metrics, so that a profile needs several.
//!
//! A struct of parameters is read as 64-bit words, after its stated size is checked against the header of CUDA 12.6. A
//! configuration is the positions of its metrics in [`METRICS`], and a counter data image is its profiler's handle.

use std::env;
use std::ffi::{CStr, CString, c_char};
use std::{ptr, slice};

use gpu_runtime::device::Counters;

use crate::driver::gpu_of_context;
use crate::export;
use crate::state::{Failure, Result, State, require};

const INVALID_PARAMETER: i32 = 1;
const INVALID_OPERATION: i32 = 7;
const INSUFFICIENT_PRIVILEGES: i32 = 35;
const METRICS_PER_PASS: usize = 4;

type Metric = (&'static CStr, fn(Counters) -> u64);

/// The simulator has no clock and no cache, and does not tell loads from stores.
const METRICS: [Metric; 5] = [
    (c"gpc__cycles_elapsed.max", |counters| counters.instructions),
    (c"smsp__inst_executed.sum", |counters| counters.instructions),
    (c"lts__t_sectors_lookup_miss.sum", |counters| counters.memory_transactions),
    (c"l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum", |counters| counters.memory_transactions / 2),
    (c"l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum", |counters| counters.memory_transactions.div_ceil(2)),
];

#[derive(Default)]
pub(crate) struct Profiler {
    metrics: Vec<u8>,
    max_ranges: usize,
    pass: usize,
    /// The ranges so far in the current pass, if one has been started.
    pushed: Option<usize>,
    is_in_range: bool,
    is_decoded: bool,
    ranges: Vec<(CString, [Option<u64>; METRICS.len()])>,
}

/// A caller's struct of parameters.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Parameters(*mut usize);

impl Parameters {
    /// The words that follow the size and the private pointer.
    fn fields<const N: usize>(self, size_bytes: usize) -> Result<&'static mut [usize; N]> {
        assert_eq!(size_bytes.div_ceil(8), 2 + N);
        // SAFETY: only a C caller makes a `Parameters`, which points to a struct of the size that it states, with its
        // padding. The words are used only during the call.
        unsafe {
            let is_whole = *self.0 == size_bytes && *self.0.add(1) == 0;
            require(is_whole, INVALID_PARAMETER, "the size must be that of CUDA 12.6, and pPriv null")?;
            Ok(&mut *self.0.add(2).cast())
        }
    }
}

/// # Safety
/// The caller of the C function passes `count` elements at `address`.
unsafe fn array<'a, T>(address: usize, count: usize) -> &'a mut [T] {
    // SAFETY: the caller vouches for the array.
    unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address), count) }
}

/// # Safety
/// The caller of the C function passes `count` terminated names at `address`.
unsafe fn metrics(address: usize, count: usize) -> Result<Vec<u8>> {
    // SAFETY: the caller vouches for the names.
    let names = unsafe { array::<*const c_char>(address, count).iter().map(|&name| CStr::from_ptr(name)) };
    let positions = names.map(|name| Some(METRICS.iter().position(|metric| metric.0 == name)? as u8));
    positions.collect::<Option<_>>().ok_or(Failure::BrokenRule(INVALID_PARAMETER, "the metric is not modelled"))
}

impl State {
    fn profiler(&mut self, handle: usize) -> Result<&mut Profiler> {
        let gpu = self.current()?;
        self.profilers.get(gpu, handle)
    }

    fn metric_list(&mut self, handle: usize) -> Result<&mut Vec<u8>> {
        self.metric_lists.get(0, handle)
    }

    /// # Safety
    /// The caller of the C function passes a counter data image.
    unsafe fn decoded(&mut self, image: usize) -> Result<&mut Profiler> {
        // SAFETY: the caller vouches for the image.
        let profiler = self.profiler(usize::from_le_bytes(unsafe { array(image, 1) }[0]))?;
        require(profiler.is_decoded, INVALID_OPERATION, "the data must have been decoded").map(|()| profiler)
    }

    /// What the current GPU has done since this was last asked.
    fn take_counters(&mut self) -> Result<Counters> {
        let gpu = self.current()?;
        self.advance_all(gpu)?;
        Ok(self.gpus[gpu].engine.take_counters().unwrap_or_default())
    }
}

export! {
    fn cuptiProfilerInitialize(state, given: Parameters) {
        given.fields::<0>(16).and(state.gpu(0)).map(drop)
    }

    fn cuptiDeviceGetChipName(state, given: Parameters) {
        let [device, name] = given.fields(32)?;
        *name = c"GH100".as_ptr().expose_provenance();
        state.gpu(*device as i32).map(drop)
    }

    fn cuptiProfilerGetCounterAvailability(_, given: Parameters) {
        let [context, size_bytes, _] = given.fields(40)?;
        *size_bytes = 1;
        gpu_of_context(*context)?;
        env::var_os("STAND_IN_DENIES_COUNTERS").map_or(Ok(()), |_| Err(Failure::Status(INSUFFICIENT_PRIVILEGES)))
    }

    fn cuptiProfilerHostInitialize(state, given: Parameters) {
        let [kind, chip, availability, host] = given.fields(48)?;
        require(*kind as u32 == 0 && *chip != 0 && *availability != 0, INVALID_PARAMETER, "a range profiler needs its chip")?;
        *host = state.metric_lists.add(0, Vec::new());
        Ok(())
    }

    fn cuptiProfilerHostDeinitialize(state, given: Parameters) {
        state.metric_lists.remove(0, given.fields::<1>(24)?[0]).map(drop)
    }

    fn cuptiProfilerHostConfigAddMetrics(state, given: Parameters) {
        let &mut [host, names, count] = given.fields(40)?;
        // SAFETY: the caller passes the names.
        state.metric_list(host)?.extend(unsafe { metrics(names, count) }?);
        Ok(())
    }

    fn cuptiProfilerHostGetConfigImageSize(state, given: Parameters) {
        let [host, size_bytes] = given.fields(32)?;
        state.metric_list(*host).map(|metrics| *size_bytes = metrics.len())
    }

    fn cuptiProfilerHostGetConfigImage(state, given: Parameters) {
        let &mut [host, size_bytes, image] = given.fields(40)?;
        // SAFETY: the caller passes the image.
        state.metric_list(host).map(|metrics| unsafe { array(image, size_bytes) }.copy_from_slice(metrics))
    }

    fn cuptiProfilerHostGetNumOfPasses(_, given: Parameters) {
        given.fields(40).map(|[size_bytes, _, passes]| *passes = size_bytes.div_ceil(METRICS_PER_PASS))
    }

    fn cuptiRangeProfilerEnable(state, given: Parameters) {
        let [context, profiler] = given.fields(32)?;
        let gpu = gpu_of_context(*context)?;
        require(state.profilers.on(gpu).is_empty(), INVALID_OPERATION, "a context has one range profiler")?;
        *profiler = state.profilers.add(gpu, Profiler::default());
        Ok(())
    }

    fn cuptiRangeProfilerDisable(state, given: Parameters) {
        let gpu = state.current()?;
        let profiler = state.profilers.remove(gpu, given.fields::<1>(24)?[0])?;
        require(profiler.pushed.is_none(), INVALID_OPERATION, "the pass must have been stopped")
    }

    fn cuptiRangeProfilerGetCounterDataSize(state, given: Parameters) {
        let [profiler, _, _, max_ranges, max_nodes, size_bytes] = given.fields(64)?;
        state.profiler(*profiler)?;
        *size_bytes = size_of::<usize>();
        require((1..=*max_nodes as u32 as usize).contains(max_ranges), INVALID_PARAMETER, "each range needs a node")
    }

    fn cuptiRangeProfilerCounterDataImageInitialize(_, given: Parameters) {
        // SAFETY: the caller passes the image.
        given.fields(40).map(|&mut [profiler, size_bytes, image]| unsafe { array(image, size_bytes) }.copy_from_slice(&profiler.to_le_bytes()))
    }

    fn cuptiRangeProfilerSetConfig(state, given: Parameters) {
        let &mut [profiler, config_bytes, config, _, _, modes, max_ranges, levels, pass, target_level] = given.fields(90)?;
        let is_modelled = modes == 2 | 3 << 32 && levels as u32 == 1 | 1 << 16 && pass == 0 && target_level as u16 == 1;
        require(is_modelled, INVALID_PARAMETER, "only the user's ranges on one level and the user's replay are modelled")?;
        // SAFETY: the caller passes the configuration.
        let metrics = unsafe { array(config, config_bytes) }.to_vec();
        state.profiler(profiler).map(|profiler| *profiler = Profiler { metrics, max_ranges, ..Profiler::default() })
    }

    fn cuptiRangeProfilerStart(state, given: Parameters) {
        let profiler = state.profiler(given.fields::<1>(24)?[0])?;
        let has_pass = profiler.pass * METRICS_PER_PASS < profiler.metrics.len();
        require(has_pass && profiler.pushed.replace(0).is_none(), INVALID_OPERATION, "a pass must be left, and none running")
    }

    fn cuptiRangeProfilerPushRange(state, given: Parameters) {
        let &mut [profiler, name] = given.fields(32)?;
        state.take_counters()?;
        // SAFETY: the caller passes a terminated name.
        let (profiler, name) = (state.profiler(profiler)?, unsafe { CStr::from_ptr(ptr::with_exposed_provenance(name)) });
        let number = profiler.pushed.filter(|&pushed| pushed < profiler.max_ranges && !profiler.is_in_range);
        let number = number.ok_or(Failure::BrokenRule(INVALID_OPERATION, "a range needs a pass with room, and cannot nest"))?;
        profiler.ranges.extend((profiler.pass == 0).then(|| (name.to_owned(), Default::default())));
        profiler.is_in_range = true;
        require(profiler.ranges.get(number).is_some_and(|range| *range.0 == *name), INVALID_OPERATION, "passes must have the same ranges")
    }

    fn cuptiRangeProfilerPopRange(state, given: Parameters) {
        let counters = state.take_counters()?;
        let profiler = state.profiler(given.fields::<1>(24)?[0])?;
        let (Some(number), true) = (profiler.pushed, std::mem::take(&mut profiler.is_in_range)) else {
            return Err(Failure::BrokenRule(INVALID_OPERATION, "a range must be open"));
        };
        for &metric in profiler.metrics.iter().skip(profiler.pass * METRICS_PER_PASS).take(METRICS_PER_PASS) {
            profiler.ranges[number].1[metric as usize] = Some(METRICS[metric as usize].1(counters));
        }
        profiler.pushed = Some(number + 1);
        Ok(())
    }

    fn cuptiRangeProfilerStop(state, given: Parameters) {
        let [profiler, pass, _, is_complete] = given.fields(41)?;
        let profiler = state.profiler(*profiler)?;
        require(profiler.pushed.take().is_some(), INVALID_OPERATION, "a pass must be running")?;
        profiler.pass += 1;
        (*pass, *is_complete) = (profiler.pass, usize::from(profiler.pass * METRICS_PER_PASS >= profiler.metrics.len()));
        Ok(())
    }

    fn cuptiRangeProfilerDecodeData(state, given: Parameters) {
        let profiler = state.profiler(given.fields::<2>(32)?[0])?;
        profiler.is_decoded = profiler.pushed.is_none();
        require(profiler.is_decoded, INVALID_OPERATION, "the pass must have been stopped")
    }

    fn cuptiRangeProfilerGetCounterDataInfo(state, given: Parameters) {
        let [image, _, count] = given.fields(40)?;
        // SAFETY: the caller passes the image.
        unsafe { state.decoded(*image) }.map(|profiler| *count = profiler.ranges.len())
    }

    fn cuptiRangeProfilerCounterDataGetRangeInfo(state, given: Parameters) {
        let [image, _, range, _, name] = given.fields(56)?;
        // SAFETY: the caller passes the image.
        unsafe { state.decoded(*image) }.map(|profiler| *name = profiler.ranges[*range].0.as_ptr().expose_provenance())
    }

    fn cuptiProfilerHostEvaluateToGpuValues(state, given: Parameters) {
        let &mut [host, image, _, range, names, count, values] = given.fields(72)?;
        state.metric_list(host)?;
        // SAFETY: the caller passes the image, the names and room for as many values.
        let (profiler, metrics, values) = unsafe { (state.decoded(image)?, metrics(names, count)?, array(values, count)) };
        for (value, metric) in values.iter_mut().zip(metrics) {
            *value = profiler.ranges[range].1[metric as usize].map_or(f64::NAN, |count| count as f64);
        }
        Ok(())
    }
}
