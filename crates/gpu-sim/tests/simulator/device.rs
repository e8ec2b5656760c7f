//! Runs small kernels and GEMMs through the device interface.

use gpu_runtime::device::{
    Address, Blas, ComputeType, Counters, Device, DeviceError, Extent, GemmCall, GemmMatrix, Stream,
};
use gpu_sim::SimDevice;
use hlo_ir::ElementType;

/// A body starts on line 12, with its thread's index in `%r0`, the address of 128 words of output in `%rd0`, that of
/// its own word in `%rd1`, and that of its own word of `tile` in `%rd2`.
fn module(body: &str) -> String {
    format!(
        ".version 7.8
        .target sm_80
        .address_size 64
        .const .align 4 .b8 table[8] = {{1, 2}};
        .visible .entry k(.param .u64 .ptr .global .align 16 out) .maxntid 128 {{
        .reg .pred %p<4>; .reg .b16 %rs<4>; .reg .b32 %r<8>; .reg .b64 %rd<8>;
        .shared .align 4 .b8 tile[256]; .local .align 4 .b8 depot[8];
        mov.u32 %r0, %tid.x; // The thread.
        ld.param.b64 %rd0, [out];
        mad.wide.u32 %rd1, %r0, 4, %rd0;
        mov.b64 %rd2, tile; mad.wide.u32 %rd2, %r0, 4, %rd2;
        {body}
        ret; }}"
    )
}

struct Rig {
    device: SimDevice,
    stream: Box<dyn Stream>,
}

impl Rig {
    fn new() -> Self {
        let device = SimDevice::new();
        Self { stream: device.create_stream(Blas::Needed).unwrap(), device }
    }

    fn upload(&mut self, values: &[f32]) -> Address {
        let address = self.device.allocate(size_of_val(values)).unwrap();
        // SAFETY: the simulator checks every address and handle, here and below.
        unsafe { self.stream.upload(bytemuck::cast_slice(values), address) }.unwrap();
        address
    }

    fn download(&mut self, address: Address, count: usize) -> Vec<u32> {
        let mut words = vec![0_u32; count];
        // SAFETY: as above.
        unsafe { self.stream.download(address, bytemuck::cast_slice_mut(&mut words)) }.unwrap();
        words
    }

    fn launch(&mut self, body: &str, blocks: u32, threads: u32, parameters: &[u64]) -> Result<(), DeviceError> {
        let module = self.device.load_module(&module(body))?;
        // SAFETY: as above.
        unsafe { self.stream.launch(self.device.kernel(module, "k")?, blocks, threads, parameters) }
    }

    fn gemm(&mut self, call: GemmCall) -> Result<(), DeviceError> {
        // SAFETY: as above.
        unsafe { self.stream.gemm(&call) }
    }
}

/// Each thread's `%r1` after the body.
fn run(threads: u32, body: &str) -> Result<(Vec<u32>, Counters), DeviceError> {
    let mut rig = Rig::new();
    let out = rig.device.allocate(512)?;
    rig.launch(&format!("{body} st.global.b32 [%rd1], %r1;"), 1, threads, &[out])?;
    Ok((rig.download(out, threads as usize), rig.stream.take_counters().unwrap()))
}

#[track_caller]
fn assert_fails<T>(result: Result<T, DeviceError>, expected: &str) {
    let message = result.err().unwrap_or_else(|| panic!("no error, expected `{expected}`")).to_string();
    assert!(message.contains(expected), "`{message}` lacks `{expected}`");
}

#[test]
fn scalar_instructions_follow_the_isa() {
    for (body, expected) in [
        ("shr.s32 %r1, -8, 40;", u32::MAX),
        ("mov.b64 %rd3, out; ld.param.b64 %rd4, [%rd3]; setp.eq.b64 %p1, %rd4, %rd0; selp.b32 %r1, 7, 0, %p1;", 7),
        ("add.s32 %r2, -1, 0; shr.u32 %r1, %r2, 28;", 15),
        ("shl.b32 %r1, 1, 32;", 0),
        ("mul.hi.s32 %r1, -2, 3;", u32::MAX),
        ("mul.hi.u64 %rd3, -1, -1; cvt.u32.u64 %r1, %rd3;", u32::MAX - 1),
        ("rem.s32 %r1, -7, 4;", -3_i32 as u32),
        ("bfe.s32 %r1, 0xF00, 8, 4;", u32::MAX),
        ("bfi.b32 %r1, 0xFF, 0x1000, 4, 4;", 0x10f0),
        ("prmt.b32 %r1, 0x33221180, 0x77665544, 0x7480U;", 0x7744_ff80),
        ("shf.l.wrap.b32 %r1, 0x80000000, 1, 33;", 3),
        ("add.cc.u32 %r2, -1, 1; addc.u32 %r1, 4, 0;", 5),
        ("sub.cc.u32 %r2, 0, 1; subc.u32 %r1, 4, 0;", 3),
        ("add.s16x2 %r1, 0x0001FFFF, 0x00010001;", 0x0002_0000),
        ("mov.b32 {%rs1, %rs2}, 0x12345678; mov.b32 %r1, {%rs2, %rs1};", 0x5678_1234),
        ("cvt.s32.s8 %r1, 0x180;", -128_i32 as u32),
        ("cvt.sat.u8.s32 %r1, -5;", 0),
        ("cvt.rzi.s32.f32 %r1, 0f7F800000;", i32::MAX as u32),
        ("cvt.rzi.s32.f32 %r1, 0f7FC00000;", 0),
        ("cvt.rzi.s32.f64 %r1, 0d7FF8000000000000;", 1 << 31),
        ("cvt.rni.s32.f32 %r1, 0f40200000;", 2),
        ("cvt.rn.f16.f64 %rs1, 0d3FF0020000000001; cvt.u32.u16 %r1, %rs1;", 0x3c01),
        ("cvt.rn.f32.u64 %r1, 0x8000008000000001;", 0x5f00_0001),
        ("cvt.rn.bf16x2.f32 %r1, 0f3F800000, 0f40000000;", 0x3f80_4000),
        ("fma.rn.f32 %r1, 0f3F800001, 0f3F800001, 0fBF800002;", 0x2880_0000),
        ("min.f32 %r1, 0f00000000, 0f80000000;", 1 << 31),
        ("max.f32 %r1, 0f7FC00000, 0f3F800000;", 0x3f80_0000),
        ("max.NaN.f32 %r1, 0f3F800000, 0f7FC00000;", 0x7fff_ffff),
        ("copysign.f32 %r1, 0f80000000, 0f3F800000;", 0xbf80_0000),
        ("setp.ne.f32 %p1, 0f7FC00000, 0f00000000; selp.b32 %r1, 1, 2, %p1;", 2),
        ("setp.ltu.f32 %p1, 0f7FC00000, 0f00000000; selp.b32 %r1, 1, 2, %p1;", 1),
        ("ld.const.v2.b32 {%r2, %r3}, [table]; add.s32 %r1, %r2, %r3;", 0x0201),
        ("cvta.local.u64 %rd3, depot; st.b8 [%rd3+1], 200; ld.local.s8 %r1, [depot+1];", -56_i32 as u32),
    ] {
        assert_eq!(run(1, body).unwrap().0, [expected], "{body}");
    }
}

#[test]
fn threads_exchange_values() {
    let check = |body: &str, expected: fn(u32) -> u32| {
        assert_eq!(run(64, body).unwrap().0, (0..64).map(expected).collect::<Vec<_>>(), "{body}");
    };
    check("shfl.sync.bfly.b32 %r1, %r0, 5, 31, -1;", |t| t ^ 5);
    check("shfl.sync.down.b32 %r1, %r0, 2, 0x181F, -1;", |t| if t % 8 < 6 { t + 2 } else { t });
    check("shfl.sync.up.b32 %r1, %r0, 1, 0, -1;", |t| if t % 32 > 0 { t - 1 } else { t });
    check("shfl.sync.idx.b32 %r1, %r0, 3, 0x101F, -1;", |t| t / 16 * 16 + 3);
    check("setp.lt.u32 %p1, %r0, 35; vote.sync.ballot.b32 %r1, %p1, -1;", |t| if t < 32 { u32::MAX } else { 7 });
    check("redux.sync.max.u32 %r1, %r0, -1;", |t| t | 31);
    check("st.shared.b32 [%rd2], %r0; bar.sync 0; ld.shared.b32 %r1, [tile+160];", |_| 40);
    check(
        "st.shared.b32 [%rd2], 0; bar.sync 0; red.shared.add.u32 [tile], 2; bar.sync 0; ld.shared.b32 %r1, [tile];",
        |_| 128,
    );
    // The odd lanes come to the shuffle from later in the text.
    check(
        "and.b32 %r2, %r0, 1; setp.eq.b32 %p1, %r2, 1; mov.b32 %r3, %r0; @%p1 bra ODD;
        JOIN: shfl.sync.bfly.b32 %r1, %r3, 1, 31, -1; bra.uni END;
        ODD: add.s32 %r3, %r3, 100; bra.uni JOIN; END:",
        |t| if t % 2 == 0 { t + 101 } else { t - 1 },
    );
    let by_warp = "st.shared.b32 [%rd2], %r0; bar.warp.sync -1; ld.shared.b32 %r1, [tile+4];";
    assert_eq!(run(32, by_warp).unwrap().0, [1; 32]);
    let then_own = format!("{by_warp} bar.warp.sync -1; ld.shared.b32 %r1, [%rd2]; st.shared.b32 [%rd2], 0;");
    assert_eq!(run(2, &then_own).unwrap().0, [0, 1]);
    assert_fails(run(64, by_warp), "unwritten shared");
}

#[test]
fn faults_name_their_place_and_cause() {
    for (body, expected) in [
        ("setp.eq.b32 %p1, %r0, 7; @%p1 trap;", "kernel k, PTX line 12, block 0, thread 7: trap"),
        ("ret; tanh.approx.f32 %r1, %r1;", "PTX line 12: kernel k: unknown instruction `tanh.approx.f32`"),
        ("add.rz.f32 %r1, %r1, %r1;", "unknown instruction `add.rz.f32`"),
        ("mov.b32 %r8, 0;", "unknown name `%r8`"),
        ("bra NOWHERE;", "unknown label"),
        (".shared .b8 large[49000];", "static shared memory"),
        ("st.global.b32 [%rd0+512], 0;", "out-of-bounds access at byte 512 of 512"),
        ("mov.b64 %rd3, out; ld.param.b64 %rd4, [%rd3+8];", "out-of-bounds access at byte 8 of 8"),
        ("st.global.b32 [%rd0+-4], 0;", "out-of-bounds access at byte -4"),
        ("st.shared.b32 [%rd2+4], 0;", "thread 63: out-of-bounds"),
        ("st.global.b32 [%rd2], 0;", "nothing in global memory"),
        ("st.global.v2.b32 [%rd1], {%r0, %r0};", "misaligned access of 8 bytes"),
        ("st.global.b16 [%rd1], 0; ld.global.b32 %r1, [%rd1];", "unwritten global"),
        ("ld.shared.b32 %r1, [%rd2];", "unwritten shared"),
        ("ld.local.b32 %r1, [depot];", "unwritten local"),
        ("st.shared.b32 [tile], %r0;", "race"),
        ("st.shared.b32 [%rd2], 0; ld.shared.b32 %r1, [tile+252];", "race with thread 63"),
        ("st.shared.b32 [%rd2], 0; bar.sync 0; ld.shared.b32 %r1, [tile]; st.shared.b32 [%rd2], 1;", "race"),
        ("setp.lt.u32 %p1, %r0, 40; @%p1 bar.sync 0;", "divergent barrier"),
        ("setp.lt.u32 %p1, %r0, 32; @%p1 bar.sync 0; @!%p1 bar.sync 0;", "divergent barrier"),
        ("setp.lt.u32 %p1, %r0, 48; @%p1 shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1; bar.sync 0;", "lanes 0xffff0000"),
        ("setp.eq.u32 %p1, %r0, 1; @%p1 ret; shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;", "lanes 0x00000002"),
    ] {
        assert_fails(run(64, body), expected);
    }
}

#[test]
fn invalid_launches_are_refused() {
    let mut rig = Rig::new();
    assert_fails(rig.launch("", 0, 1, &[0]), "0 blocks");
    assert_fails(rig.launch("", 1, 1025, &[0]), "1025 threads");
    assert_fails(rig.launch("", 1, 129, &[0]), ".maxntid 128");
    assert_fails(rig.launch("", 1, 1, &[0, 0]), "2 parameters");
}

#[test]
fn blocks_run_in_descending_order_and_start_with_unwritten_shared_memory() {
    let mut rig = Rig::new();
    let out = rig.upload(&[1.0]);
    rig.launch("mov.u32 %r1, %ctaid.x; st.global.b32 [%rd0], %r1;", 3, 1, &[out]).unwrap();
    assert_eq!(rig.download(out, 1), [0]);
    let body =
        "mov.u32 %r1, %ctaid.x; setp.eq.b32 %p1, %r1, 1; @%p1 st.shared.b32 [tile], 0; ld.shared.b32 %r1, [tile];";
    assert_fails(rig.launch(body, 2, 1, &[out]), "block 0, thread 0: read of unwritten shared");
}

#[test]
fn counters_count_warps_sectors_and_divergence() {
    let (_, counters) = run(64, "setp.lt.u32 %p1, %r0, 8; @%p1 bra END; mov.b32 %r1, 0; END:").unwrap();
    assert_eq!(counters, Counters { instructions: 20, memory_transactions: 8, divergent_branches: 1 });
}

#[test]
fn graphs_run_when_replayed_and_copies_keep_bytes_unwritten() {
    let mut rig = Rig::new();
    let (unwritten, out) = (rig.device.allocate(4).unwrap(), rig.upload(&[1.0]));
    let read = "ld.global.b32 %r1, [%rd0];";
    rig.stream.begin_capture().unwrap();
    // SAFETY: the simulator checks every address.
    unsafe { rig.stream.copy(unwritten, out, 4) }.unwrap();
    assert_fails(rig.stream.synchronize(), "capturing");
    let graph = rig.stream.end_capture().unwrap();
    rig.launch(read, 1, 1, &[out]).unwrap();
    // SAFETY: the graph is this stream's.
    unsafe { rig.stream.replay(graph) }.unwrap();
    assert_fails(rig.launch(read, 1, 1, &[out]), "unwritten global");
}

#[test]
fn gemm_is_column_major_and_checks_its_arguments() {
    let mut rig = Rig::new();
    let mut matrix = |values: &[f32], leading_dimension| GemmMatrix {
        address: rig.upload(values),
        element_type: ElementType::F32,
        leading_dimension,
        batch_stride: 0,
    };
    let (a, b, c) = (matrix(&[1.0, 2.0, 3.0, 4.0], 2), matrix(&[1.0, 10.0, 100.0, 1000.25], 2), matrix(&[0.0; 4], 2));
    let compute_type = ComputeType::F32;
    let call =
        GemmCall { transpose_a: false, transpose_b: false, m: 2, n: 2, k: 2, a, b, c, batch_count: 1, compute_type };
    for (call, expected) in [
        (call, [31.0, 42.0, 3100.75, 4201.0]),
        (GemmCall { transpose_a: true, ..call }, [21.0, 43.0, 2100.5, 4301.0]),
        (GemmCall { transpose_b: true, ..call }, [301.0, 402.0, 3010.75, 4021.0]),
        (GemmCall { compute_type: ComputeType::F32FastTf32, ..call }, [31.0, 42.0, 3101.5, 4202.0]),
    ] {
        rig.gemm(call).unwrap();
        assert_eq!(rig.download(c.address, 4), expected.map(f32::to_bits));
    }
    assert_fails(rig.gemm(GemmCall { m: 3, ..call }), "leading dimension of A");
    assert_fails(rig.gemm(GemmCall { n: 3, ..call }), "B: out-of-bounds");
    assert_fails(rig.gemm(GemmCall { c: a, ..call }), "overlaps");
    assert_fails(rig.gemm(GemmCall { batch_count: 2, ..call }), "overlaps");
    assert_fails(rig.gemm(GemmCall { compute_type: ComputeType::F64, ..call }), "not supported");
}

/// Launches on the first `size_bytes` of a larger allocation, and returns the fault if there is one.
fn confined_fault(body: &str, [blocks, threads]: [u32; 2], size_bytes: usize, is_written: bool) -> Option<String> {
    let mut rig = Rig::new();
    let output = rig.upload(&[0.0; 256]);
    rig.stream.confine_next_launch(&[Extent { size_bytes, is_written }]);
    rig.launch(body, blocks, threads, &[output]).err().map(|error| error.to_string())
}

#[test]
fn a_kernel_is_kept_within_its_slices() {
    let store = "st.global.b32 [%rd1], %r0;";
    assert_eq!(confined_fault(store, [1, 32], 128, true), None);
    let stray = confined_fault(store, [1, 33], 128, true).unwrap();
    assert!(
        stray.ends_with("thread 32: out-of-bounds access at byte 128 of 128 bytes of an argument's memory"),
        "{stray}"
    );
    assert!(confined_fault(store, [1, 32], 128, false).unwrap().ends_with("which the kernel may only read"));
}

#[test]
fn races_in_global_memory_are_found() {
    let race =
        |body: &str, launch| Some(confined_fault(body, launch, 512, true)?.split_once("race with ")?.1.to_owned());
    let (own, first) = ("st.global.b32 [%rd1], %r0;", "ld.global.b32 %r1, [%rd0];");
    let in_block = Some("another thread of the block at byte 0 of an argument".to_owned());
    assert_eq!(race(own, [2, 32]).unwrap(), "another block at byte 0 of an argument");
    assert_eq!(race("st.global.b32 [%rd0], %r0;", [1, 2]), in_block);
    assert_eq!(race(&format!("{own} {first}"), [1, 2]), in_block);
    assert_eq!(race(&format!("{first} {own}"), [1, 64]), in_block);
    assert_eq!(confined_fault(&format!("{first} bar.sync 0; {own} bar.sync 0; {first}"), [1, 64], 512, true), None);
    assert_eq!(confined_fault(first, [2, 64], 512, true), None);
}

/// The expected places follow the formulas of the PTX manual for `mma.m16n8k16` with `f16`, element by element.
#[test]
fn a_matrix_product_has_the_fragments_of_the_manual() {
    let (a, b) = (|row: u32, k: u32| (row * 3 + k) % 7, |k: u32, column: u32| (k + column * 5) % 11);
    let mut registers = Vec::new();
    for (group, member) in (0..32).map(|lane| (lane >> 2, lane % 4)) {
        let of_a = (0..8).map(|i| {
            a(group + 8 * u32::from(matches!(i, 2 | 3 | 6 | 7)), member * 2 + (i & 1) + 8 * u32::from(i >= 4))
        });
        let of_b = (0..4).map(|i| b(member * 2 + (i & 1) + 8 * u32::from(i >= 2), group));
        registers.extend(of_a.chain(of_b).chain([0; 4]).map(|value| half::f16::from_f32(value as f32).to_bits()));
    }
    let words: Vec<f32> =
        registers.chunks(2).map(|pair| f32::from_bits(u32::from(pair[0]) | u32::from(pair[1]) << 16)).collect();
    let body = "mad.wide.u32 %rd3, %r0, 32, %rd0; ld.global.v4.b32 {%r1, %r2, %r3, %r4}, [%rd3];
        ld.global.v2.b32 {%r5, %r6}, [%rd3+16]; mov.b32 %r7, 0f3F800000;
        mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%r1, %r2, %r3, %r4}, {%r1, %r2, %r3, %r4}, {%r5, %r6}, {%r7, %r7, %r7, %r7};
        st.global.v4.b32 [%rd3], {%r1, %r2, %r3, %r4};";
    let mut rig = Rig::new();
    let address = rig.upload(&words);
    rig.launch(body, 1, 32, &[address]).unwrap();
    for (sums, lane) in rig.download(address, 256).chunks(8).zip(0..) {
        let sum =
            |i: u32| (0..16).map(|k| a((lane >> 2) + 8 * (i / 2), k) * b(k, lane % 4 * 2 + i % 2)).sum::<u32>() + 1;
        assert_eq!(sums[..4], [0, 1, 2, 3].map(|i| (sum(i) as f32).to_bits()), "lane {lane}");
    }
    assert!(rig.launch(body, 1, 16, &[address]).unwrap_err().to_string().contains("lanes 0xffff0000 are needed"));
}
