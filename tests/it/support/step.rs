//! Short names for the answers of a fake server.

pub use reqwest_resilience::testing::Answer as Step;

pub fn status(status: u16) -> Step {
    Step::status(status)
}

pub fn ok() -> Step {
    status(200)
}

pub fn closed() -> Step {
    Step::closed()
}

pub fn silence() -> Step {
    Step::silence()
}

pub trait StepExt {
    /// Declares a length for a body that is sent in chunks.
    fn length(self, length: usize) -> Self;
}

impl StepExt for Step {
    fn length(self, length: usize) -> Self {
        self.header("content-length", length.to_string())
    }
}
