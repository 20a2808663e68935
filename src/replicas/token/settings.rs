//! The methods of `Auth` that need the feature `valkey`.

use crate::auth::settings::{Auth, SecretKey};

impl Auth {
    /// Shares the token between all replicas of your service. One of them refreshes it, under a
    /// lock, and the others take the result.
    ///
    /// The token is stored encrypted under `key`: 32 random bytes, the same in every replica. A
    /// stored token that is damaged, or is under another key, is never sent. A call that needs it
    /// fails with an error that says so. To change the key, deploy it with a new
    /// [`prefix`](crate::Valkey::prefix). Old and new replicas share nothing meanwhile, so stop the
    /// old ones first if a refresh token works only once.
    ///
    /// A store that is new, has restarted or has failed over delays the first refresh by up to the
    /// [`lock_life`](crate::Valkey::lock_life) of 5 s.
    ///
    /// ```
    /// use reqwest_resilience::{Auth, Token};
    ///
    /// # let key_from_your_secret_store = [7; 32];
    /// let auth = Auth::bearer("https://api.example.com", |_| async { Ok(Token::new("t")) })
    ///     .shared(key_from_your_secret_store);
    /// ```
    ///
    /// Needs the feature `valkey`. `build` fails without
    /// [`shared_state`](crate::ResilienceBuilder::shared_state).
    #[must_use]
    pub fn shared(mut self, key: [u8; 32]) -> Self {
        self.sharing_key = Some(SecretKey(key));
        self
    }

    /// Lets each replica refresh a [shared](Self::shared) token by itself while the store is out of
    /// reach. By default it uses the token that it holds, and after that its calls wait.
    ///
    /// Allow it if one refresh does not spoil another, as with client credentials. With [refresh
    /// tokens](Self::refresh_token_storage) that work once, two replicas could spend the same one.
    ///
    /// Needs the feature `valkey`.
    #[must_use]
    pub fn refresh_without_store(mut self, allow: bool) -> Self {
        self.refreshes_without_store = allow;
        self
    }
}
