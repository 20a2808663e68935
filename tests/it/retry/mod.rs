//! What is sent again, when, and how often.

mod budget;
mod duplicates;
mod rejections;
mod retries;
mod waits;
