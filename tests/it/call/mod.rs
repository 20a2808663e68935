//! The course of one call: admission, hedging, and attempts that never leave.

mod hedging;
mod overload;
mod unpolled;
mod unsent;
