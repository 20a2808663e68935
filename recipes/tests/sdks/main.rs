//! Each recipe against a loopback server.

mod github;
mod openai;
mod progenitor;
mod s3;
mod support;
