//! The other side: an API with a quota, its issuer, and the users' storage for refresh tokens.
//!
//! An access token and the refresh token that comes with it are the same number.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use http::{Request, Response, StatusCode};
use reqwest::Body;
use tokio::time::{Instant, sleep};

use crate::support::api::{self, Answer, Api};

pub(crate) struct Vendor {
    start: Instant,
    /// Calls in each whole second.
    quota: u32,
    books: Mutex<Books>,
}

#[derive(Clone, Default)]
pub(crate) struct Books {
    /// For each second, the calls that were served and those that got a 429.
    pub(crate) seconds: Vec<[u32; 2]>,
    /// The token of each call, in order.
    pub(crate) tokens_used: Vec<u32>,
    pub(crate) issuer_takes: Duration,
    pub(crate) newest: u32,
    /// Access tokens up to this one have expired.
    pub(crate) expired: u32,
    /// The process that asked for the newest token.
    pub(crate) last_asker: u32,
    pub(crate) spent_twice: u32,
    spent: HashSet<u32>,
    stored: u32,
}

impl Vendor {
    /// Gives its URL too.
    pub(crate) fn start(quota: u32, start: Instant) -> (Arc<Self>, String) {
        let vendor = Arc::new(Self { start, quota, books: Mutex::default() });
        (Arc::clone(&vendor), api::listen(vendor).into())
    }

    pub(crate) fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap()
    }

    fn serve(&self, token: Option<u32>) -> Response<Body> {
        let (books, second) = (&mut *self.books(), self.start.elapsed().as_secs() as usize);
        books.tokens_used.extend(token);
        if token.is_some_and(|token| token <= books.expired) {
            return api::reply(StatusCode::UNAUTHORIZED);
        }
        books.seconds.resize(second + 1, [0, 0]);
        let is_over = books.seconds[second][0] >= self.quota;
        books.seconds[second][usize::from(is_over)] += 1;
        api::reply(if is_over { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK })
    }

    /// It counts a refresh token that comes again, and is kind enough to accept it.
    fn issue(&self, refresh_token: Option<u32>, asker: u32) -> (u32, Duration) {
        let books = &mut *self.books();
        books.spent_twice += u32::from(refresh_token.is_some_and(|it| !books.spent.insert(it)));
        (books.newest, books.last_asker) = (books.newest + 1, asker);
        (books.newest, books.issuer_takes)
    }
}

impl Api for Vendor {
    async fn answer(&self, request: Request<Body>) -> Answer {
        let header =
            |name| request.headers().get(name)?.to_str().ok()?.rsplit(' ').next()?.parse().ok();
        let (action, number) = request.uri().path()[1..].split_once('/').unwrap_or_default();
        let number = match action {
            "token" => {
                let (number, time) = self.issue(number.parse().ok(), header("replica").unwrap());
                sleep(time).await;
                number
            }
            "load" => self.books().stored,
            "store" => std::mem::replace(&mut self.books().stored, number.parse().unwrap()),
            _ => return Ok(self.serve(header("authorization"))),
        };
        Ok(Response::new(number.to_string().into()))
    }
}
