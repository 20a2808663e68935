//! What is sent again, when, and how often.

mod budget;
mod duplicates;
mod garbled;
mod patience;
mod rejections;
mod remedies;
mod retries;
mod waits;
