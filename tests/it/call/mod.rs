//! The course of one call: admission, hedging, and attempts that never leave.

mod broken_bodies;
mod hedging;
mod overload;
mod unpolled;
mod unsent;
