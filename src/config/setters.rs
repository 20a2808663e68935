//! The setters that name an origin or an API, which a `Config` and the builder both have.

/// Adds the setters to a type that has a method `client`, which gives the `Config`.
macro_rules! origin_setters {
    () => {
        /// States that the API at `origin` honours idempotency keys, in this header.
        ///
        /// ```
        /// use reqwest::header::HeaderName;
        ///
        /// let builder = reqwest_resilience::Resilience::builder()
        ///     .idempotency_keys_for("https://api-m.paypal.com", HeaderName::from_static("paypal-request-id"));
        /// ```
        pub fn idempotency_keys_for(
            mut self,
            origin: impl AsRef<str>,
            header: http::HeaderName,
        ) -> Self {
            self.client().idempotency_keys_for.push((origin.as_ref().into(), header));
            self
        }

        /// Paces the requests to one origin, in place of [`rate_limit`](Self::rate_limit).
        ///
        /// The limit holds for each partition, and for each [`Api`](crate::Api) at that origin.
        pub fn rate_limit_for(
            mut self,
            origin: impl AsRef<str>,
            limit: $crate::limit::RateLimit,
        ) -> Self {
            self.client().rate_limit_for.push((origin.as_ref().into(), limit));
            self
        }

        /// Tells the service at `origin` each attempt's number and time limit, in headers that
        /// `ScopeLayer::trust_peers` and Envoy use. Call it once for each service of your own.
        pub fn propagate_to(mut self, origin: impl AsRef<str>) -> Self {
            self.client().propagate_to.get_or_insert_default().push(origin.as_ref().into());
            self
        }

        /// Adds a named API with settings of its own. Call it once for each.
        pub fn api(mut self, api: $crate::config::Api) -> Self {
            self.client().apis.push(api);
            self
        }
    };
}

pub(crate) use origin_setters;
