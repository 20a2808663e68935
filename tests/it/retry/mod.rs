//! What is sent again, when, and how often.

mod budget;
mod duplicates;
mod garbled;
mod on_retry;
mod patience;
mod peeking;
mod rejections;
mod remedies;
mod retries;
mod waits;
