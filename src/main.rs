fn main() -> std::process::ExitCode {
    stormgauge::main()
}
