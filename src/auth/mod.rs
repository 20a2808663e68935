//! Credentials, each bound to an origin: tokens, which all calls share and refresh once, and
//! signers.
//!
//! A call reaches a token through these modules. Each uses only those below it.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`store`] | Holds a cache for each partition of one `Auth` |
//! | [`call`] | Gives one call its token, and reports how the server answered |
//! | [`cache`] | Holds one partition's [`state`], and runs one [`refresh`] at a time |
//! | [`source`] | Gets the next token, from another replica or from the refresher |
//! | [`rotation`] | Loads and stores a refresh token that works only once |

mod cache;
mod call;
mod credentials;
pub(crate) mod error;
pub(crate) mod isolation;
pub(crate) mod lifetime;
mod refresh;
pub(crate) mod rotation;
pub(crate) mod settings;
pub(crate) mod shutdown;
mod signer;
pub(crate) mod source;
mod state;
pub(crate) mod storage;
mod store;
mod token;

pub(crate) use call::CallTokens;
pub(crate) use credentials::{AllowedEndpoint, Credentials};
pub use error::RefreshError;
pub use settings::Auth;
pub use signer::SignContext;
pub(crate) use signer::{Signed, Signer};
pub(crate) use source::JoinToken;
pub(crate) use state::Credential;
pub use storage::RefreshTokenStorage;
pub(crate) use store::TokenStore;
pub use token::{RefreshContext, RefreshReason, Token, TokenRefresher};
