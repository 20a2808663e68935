//! The same ordinary programs through bare reqwest and through `Resilience::default()`, on both
//! kinds of client and over real sockets. The program must get the same, and the server must see
//! the same, but for an [`Exception`](exception::Exception) that the program's row names.

#![allow(unreachable_pub)]

mod exception;
mod harness;
#[allow(dead_code)]
#[path = "../it/support/net.rs"]
mod net;
mod outcome;
mod program;
mod server;

mod clients;
mod failures;
mod neighbours;
mod redirects;
mod requests;
mod responses;
mod slow;
