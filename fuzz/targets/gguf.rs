#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| stormgauge::fuzzing::gguf(bytes));
