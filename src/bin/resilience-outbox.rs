//! Inspects and repairs an outbox. `docs/operating.md` is its manual.

fn main() -> std::process::ExitCode {
    reqwest_resilience::outbox::command::main()
}
