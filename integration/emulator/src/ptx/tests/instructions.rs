use super::{BASE, Launch, parse, run, run_in};

#[test]
fn arithmetic_gives_the_results_that_ptx_defines() {
    let cases: &[(&str, u64)] = &[
        ("add.s32 %r0, -1, 3", 2),
        ("sub.s32 %r0, 1, 2", 0xFFFF_FFFF),
        ("neg.s64 %d0, 2", u64::MAX - 1),
        ("mul.lo.s32 %r0, -3, 5", 0xFFFF_FFF1),
        ("mul.lo.s64 %d0, 0x100000001, -1", 0xFFFF_FFFE_FFFF_FFFF),
        ("mul.hi.u32 %r0, -1, -1", 0xFFFF_FFFE),
        ("mul.hi.s32 %r0, -1, 7", 0xFFFF_FFFF),
        ("mul.hi.u64 %d0, -1, 16", 15),
        ("mul.wide.u32 %d0, -1, 2", 0x1_FFFF_FFFE),
        ("mul.wide.s32 %d0, -1, 2", u64::MAX - 1),
        ("mad.lo.u32 %r0, 0x80000000, 2, 9", 9),
        ("mad.wide.s32 %d0, -2, 3, 10", 4),
        ("div.u32 %r0, 17, 5", 3),
        ("rem.u32 %r0, 17, 5", 2),
        ("min.u32 %r0, -1, 4", 4),
        ("min.s32 %r0, -1, 4", 0xFFFF_FFFF),
        ("max.u32 %r0, -1, 4", 0xFFFF_FFFF),
        ("max.s32 %r0, -1, 4", 4),
        ("and.b32 %r0, 12, 10", 8),
        ("or.b32 %r0, 12, 10", 14),
        ("xor.b32 %r0, 12, 10", 6),
        ("not.b32 %r0, 1", 0xFFFF_FFFE),
        ("shl.b32 %r0, 3, 31", 0x8000_0000),
        ("shl.b64 %d0, 1, 64", 0),
        ("shr.u32 %r0, -1, 32", 0),
        ("shr.s32 %r0, -8, 1", 0xFFFF_FFFC),
        ("shr.s32 %r0, -8, 99", 0xFFFF_FFFF),
        ("shf.l.wrap.b32 %r0, 0xF0000000, 1, 36", 0x1F),
        ("shf.r.wrap.b32 %r0, 0xF0, 1, 4", 0x1000_000F),
        ("bfe.u32 %r0, 0xABCD, 4, 8", 0xBC),
        ("bfi.b64 %d0, 0x1FFFF, 5, 32, 16", 0xFFFF_0000_0005),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8417", 0xFF44_1177),
        ("setp.lt.s32 %p0, -1, 0; selp.b32 %r0, 7, 8, %p0", 7),
        ("setp.lt.u32 %p0, -1, 0; selp.b32 %r0, 7, 8, %p0", 8),
        ("setp.ge.u16 %p0, 3, 3; not.pred %p1, %p0; selp.b32 %r0, 7, 8, %p1", 8),
        ("mov.u32 %r1, -2; cvt.s64.s32 %d0, %r1", u64::MAX - 1),
        ("mov.u32 %r1, -2; cvt.u64.u32 %d0, %r1", 0xFFFF_FFFE),
        ("mov.u64 %d1, 0x12345; cvt.u16.u64 %h0, %d1; cvt.u32.u16 %r0, %h0", 0x2345),
        ("mov.b64 {%r1, %r2}, 0x100000002; mov.b64 %d0, {%r2, %r1}", 0x2_0000_0001),
        ("st.global.u8 [%out], 0x80; ld.global.s8 %r0, [%out]", 0xFFFF_FF80),
        ("st.global.v2.u16 [%out], {1, 2}; ld.global.nc.u32 %r0, [%out]", 0x2_0001),
        ("add.f32 %r0, 0f40000000, 0f40400000", 5f32.to_bits().into()),
        ("mul.f32 %r0, 0f40000000, 0f40400000", 6f32.to_bits().into()),
        ("fma.rn.f32 %r0, 0f40000000, 0f40400000, 0f3F800000", 7f32.to_bits().into()),
    ];
    for &(code, expected) in cases {
        // The whole register is stored, so that stray high bits show.
        let result = if code.contains("%d0") { "%d0" } else { "%r0" };
        let body = format!("{code}; st.global.u64 [%out], {result};");
        assert_eq!(run(1, &body).unwrap(), [expected], "{code}");
    }
}

#[test]
fn lanes_that_loop_unequally_meet_again_for_a_shuffle() {
    // The loop is after the shuffle in the text, so the lane that skips it gets there first.
    let body = "
        mov.u32 %r0, 0; mov.u32 %r1, %t;
        setp.ne.u32 %p0, %r1, 0; @%p0 bra again;
    join:
        shfl.sync.bfly.b32 %r2, %r0, 1, 31, -1;
        st.global.u32 [%out], %r2; ret;
    again:
        add.u32 %r0, %r0, %r1; sub.u32 %r1, %r1, 1;
        setp.eq.u32 %p0, %r1, 0; @!%p0 bra again;
        bra.uni join;";
    let triangle = |n: u64| n * (n + 1) / 2;
    assert_eq!(run(40, body).unwrap(), (0..40).map(|t| triangle(t ^ 1)).collect::<Vec<_>>());
}

#[test]
fn a_shuffle_beyond_its_bounds_keeps_the_lanes_own_value() {
    let check = |shuffle: &str, source: fn(u64) -> Option<u64>| {
        let body = format!(
            "shfl.sync.{shuffle}, -1; selp.b32 %r1, 0, 100, %p0; add.u32 %r0, %r0, %r1;
            st.global.u32 [%out], %r0;"
        );
        let expected: Vec<_> = (0..32).map(|lane| source(lane).unwrap_or(lane + 100)).collect();
        assert_eq!(run(32, &body).unwrap(), expected, "{shuffle}");
    };
    check("down.b32 %r0|%p0, %t, 5, 31", |lane| Some(lane + 5).filter(|&source| source < 32));
    check("up.b32 %r0|%p0, %t, 5, 0", |lane| lane.checked_sub(5));
    check("idx.b32 %r0|%p0, %t, 3, 0x181F", |lane| Some(lane / 8 * 8 + 3));
}

#[test]
fn every_thread_of_a_grid_runs_once_with_its_own_coordinates() {
    let text = super::kernel_text(
        "mad.lo.u32 %r0, %ctaid.y, %nctaid.x, %ctaid.x;
        mad.lo.u32 %r0, %r0, %ntid.z, %tid.z; mad.lo.u32 %r0, %r0, %ntid.y, %tid.y;
        mul.lo.u32 %r0, %r0, %ntid.x; mad.wide.u32 %out, %r0, 8, %out;
        ld.global.u32 %r1, [%out]; add.u32 %r1, %r1, 1; st.global.u32 [%out], %r1;",
    );
    let launch =
        Launch { grid: [2, 3, 1], block: [5, 3, 3], parameters: BASE.to_le_bytes().into() };
    let mut memory = [0; 6 * 45];
    run_in(&mut memory, &parse(&text).unwrap().kernels[0], &launch).unwrap();
    assert_eq!(memory, [1; _]);
}

#[test]
fn the_benchmarks_matrix_product_is_right() {
    const SIDE: usize = 8;
    let module = parse(include_str!("../../../../../agent/bench/src/child/matmul.ptx")).unwrap();
    let (a, b) = (|at: usize| at as f32, |at: usize| (at % 5) as f32);
    let c = |at: usize| (0..SIDE).map(|k| a(at / SIDE * SIDE + k) * b(k * SIDE + at % SIDE)).sum();
    let words = |entry: &dyn Fn(usize) -> f32| -> Vec<u64> {
        let bits = |at| u64::from(entry(at).to_bits());
        (0..SIDE * SIDE).step_by(2).map(|at| bits(at) | bits(at + 1) << 32).collect()
    };
    let mut memory = [words(&a), words(&b), words(&|_| 0.0)].concat();
    let bytes = (SIDE * SIDE * 4) as u64;
    let arguments = [BASE, BASE + bytes, BASE + 2 * bytes, SIDE as u64];
    let parameters = arguments.map(u64::to_le_bytes).concat();
    let launch = Launch { grid: [2, 2, 1], block: [4, 4, 1], parameters };
    run_in(&mut memory, &module.kernels[0], &launch).unwrap();
    assert_eq!(memory[SIDE * SIDE..], words(&c));
}
