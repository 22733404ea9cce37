#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| kvferry_fuzz::queue(input));
