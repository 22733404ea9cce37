use super::{kernel_text, parse, run};
use crate::code::Code;

#[test]
fn what_the_interpreter_does_not_know_is_named() {
    for (body, named) in [
        ("atom.global.add.u32 %r0, [%out], 1;", "line 10: `atom.global.add.u32`"),
        ("add.sat.s32 %r0, %r1, %r2;", "`add.sat.s32`"),
        ("ld.local.u32 %r0, [%out];", "`ld.local.u32`"),
        ("cvt.rn.f32.u32 %r0, %r1;", "`cvt.rn.f32.u32`"),
        ("bar.sync 1;", "`bar.sync`"),
        ("add.u32 %r0, %r1;", "`add.u32`"),
        ("add.u32 %d0, %r1, 1;", "`%d0` has 64 bits"),
        ("mov.u32 %r0, %smid;", "`%smid`"),
        (".local .b8 stack[8];", "`.local`"),
        ("bra nowhere;", "`nowhere`"),
    ] {
        let error = parse(&kernel_text(body)).unwrap_err();
        assert!(error.contains(named), "{body}: {error}");
    }
}

#[test]
fn text_that_is_cut_short_is_refused() {
    let text = kernel_text("@!%p0 st.global.v2.u32 [%out+-8], {%r0, 1};");
    assert!(parse(&text).is_ok());
    for end in text.find(".entry").unwrap() + 1..text.len() {
        assert!(parse(&text[..end]).is_err(), "{}", &text[..end]);
    }
}

#[test]
fn accesses_are_checked_for_alignment_and_bounds() {
    for (body, code) in [
        ("ld.global.u32 %r0, [%out+2];", Code::MISALIGNED_ADDRESS),
        ("ld.global.v2.u64 {%d0, %d1}, [%out];", Code::MISALIGNED_ADDRESS),
        ("st.global.u8 [%out+8], 1;", Code::ILLEGAL_ADDRESS),
        ("ld.global.u8 %r0, [%out+-1];", Code::ILLEGAL_ADDRESS),
        ("ld.shared.u32 %r0, [scratch+512];", Code::ILLEGAL_ADDRESS),
        ("ld.shared.u32 %r0, [scratch+-4];", Code::ILLEGAL_ADDRESS),
        ("ld.param.u32 %r0, [base+8];", Code::ILLEGAL_ADDRESS),
        ("trap;", Code::LAUNCH_FAILED),
    ] {
        let fault = run(4, body).unwrap_err();
        assert_eq!(fault.code, code, "{body}");
        assert!(
            fault.what.starts_with("kernel `test`, block 0, warp 0, line 10"),
            "{}",
            fault.what
        );
    }
}

#[test]
fn shared_memory_starts_as_garbage() {
    let words = run(1, "ld.shared.u64 %d0, [scratch]; st.global.u64 [%out], %d0;").unwrap();
    assert_ne!(words, [0]);
}

#[test]
fn two_warps_race_unless_a_barrier_is_between_them_or_both_read() {
    let (read, write) = ("ld.shared.u32 %r0, [scratch]", "st.shared.u8 [scratch+3], 1");
    let run = |first: &str, between: &str, second: &str| {
        run(64, &format!("setp.lt.u32 %p0, %t, 32; @%p0 {first}; {between} @!%p0 {second};"))
    };
    for (first, second) in [(read, write), (write, read), (write, write)] {
        assert!(run(first, "", second).unwrap_err().what.contains("races"), "{first}; {second}");
        run(first, "bar.sync 0;", second).unwrap();
    }
    run(read, "", read).unwrap();
    run(write, "", "st.shared.u8 [scratch+2], 1").unwrap();
}

#[test]
fn a_warp_that_splits_around_a_barrier_or_a_shuffle_is_a_fault() {
    for (other, what) in
        [("bar.sync 0", "different barriers"), ("shfl.sync.idx.b32 %r0, %t, 0, 31, -1", "shuffle")]
    {
        let body = format!("setp.lt.u32 %p0, %t, 7; @%p0 bra few; bar.sync 0; ret; few: {other};");
        assert!(run(32, &body).unwrap_err().what.contains(what), "{other}");
    }
}
