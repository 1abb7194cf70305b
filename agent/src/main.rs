fn main() -> std::process::ExitCode {
    hookwatch::commands::main()
}
