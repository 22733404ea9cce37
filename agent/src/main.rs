//! The `kvferry` command.

fn main() -> std::process::ExitCode {
    kvferry_agent::cli::main(std::env::args_os()).into()
}
