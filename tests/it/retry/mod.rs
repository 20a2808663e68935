//! What is sent again, when, and how often.

mod budget;
mod duplicates;
mod patience;
mod rejections;
mod retries;
mod waits;
