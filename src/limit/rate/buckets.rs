//! The quotas that a server names, and which requests count under each.
//!
//! A server tells the bucket only in its answer. So the bucket of each path is remembered, and
//! paths that have not been seen are guessed from those that have. If two different paths below
//! `/repos` were in one bucket, and none in another, then all of `/repos` is taken to be in it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::iter;
use std::sync::Arc;

use http::Method;
use smallvec::SmallVec;

use crate::limit::Limiter;
use crate::retry::BucketName;

/// A server chooses the names, so their number is bounded for each limit and partition. Any further
/// quota applies to the whole partition, as a quota without a name does.
const MAX_BUCKETS: usize = 64;
/// Paths with ids in them never stop coming. So a table of this many prefixes starts again empty.
const MAX_PREFIXES: usize = 1024;
/// Later segments of a path are ignored, which bounds the work for each request.
const MAX_SEGMENTS: usize = 8;

/// What a request asks for.
#[derive(Clone, Copy)]
pub(crate) struct Resource<'a> {
    /// The pattern of its route. Without a route, its own path.
    pub(crate) path: &'a str,
    pub(crate) method: &'a Method,
}

impl Resource<'_> {
    /// The hash of each prefix, from the empty one. The method counts as the last segment. Only
    /// hashes are kept, since a path may hold a secret.
    fn prefixes(self) -> SmallVec<[u64; MAX_SEGMENTS + 2]> {
        let segments =
            self.path.split('/').filter(|segment| !segment.is_empty()).take(MAX_SEGMENTS);
        let mut hasher = DefaultHasher::new();
        let hashes = iter::once("").chain(segments).chain([self.method.as_str()]).map(|segment| {
            segment.hash(&mut hasher);
            hasher.finish()
        });
        hashes.collect()
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Buckets {
    limiters: HashMap<BucketName, Arc<Limiter>>,
    prefixes: HashMap<u64, Prefix>,
}

/// What is known of the paths below a prefix.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Prefix {
    /// Every path seen so far continues with the one longer prefix that has this hash.
    OneBranch(BucketName, u64),
    /// Two different paths were in this bucket, so all are taken to be.
    All(BucketName),
    Mixed,
}

impl Buckets {
    pub(crate) fn limiters(&self) -> Vec<Arc<Limiter>> {
        self.limiters.values().cloned().collect()
    }

    pub(crate) fn find(&self, resource: Resource<'_>) -> Option<Arc<Limiter>> {
        self.limiters.get(&self.name_of(resource)?).cloned()
    }

    /// Records that `resource` counts under `name`, and returns that bucket. `new` makes a missing
    /// bucket, and its argument is true for the first one.
    pub(crate) fn learn(
        &mut self,
        resource: Resource<'_>,
        name: BucketName,
        new: impl FnOnce(bool) -> Limiter,
    ) -> Option<Arc<Limiter>> {
        let count = self.limiters.len();
        if count >= MAX_BUCKETS && !self.limiters.contains_key(&name) {
            return None;
        }
        if self.name_of(resource) != Some(name) {
            self.add(resource, name);
        }
        Some(Arc::clone(self.limiters.entry(name).or_insert_with(|| Arc::new(new(count == 0)))))
    }

    fn name_of(&self, resource: Resource<'_>) -> Option<BucketName> {
        resource.prefixes().iter().rev().find_map(|prefix| match self.prefixes.get(prefix)? {
            Prefix::All(name) => Some(*name),
            Prefix::OneBranch(..) | Prefix::Mixed => None,
        })
    }

    fn add(&mut self, resource: Resource<'_>, name: BucketName) {
        if self.prefixes.len() >= MAX_PREFIXES {
            self.prefixes.clear();
        }
        let hashes = resource.prefixes();
        for (index, &hash) in hashes.iter().enumerate() {
            let prefix = match (self.prefixes.get(&hash), hashes.get(index + 1)) {
                (_, None) => Prefix::All(name),
                (None, Some(_)) if index == 0 && name.may_cover_all => Prefix::All(name),
                (None, Some(&next)) => Prefix::OneBranch(name, next),
                (Some(&old), Some(&next)) if old == Prefix::OneBranch(name, next) => old,
                (Some(&(Prefix::OneBranch(old, _) | Prefix::All(old))), _) if old == name => {
                    Prefix::All(name)
                }
                (Some(_), Some(_)) => Prefix::Mixed,
            };
            self.prefixes.insert(hash, prefix);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;
    use crate::report::LimitKind;

    fn get(path: &str) -> Resource<'_> {
        Resource { path, method: &Method::GET }
    }

    fn learn(buckets: &mut Buckets, path: &str, name: BucketName) -> bool {
        buckets.learn(get(path), name, |_| Limiter::new(LimitKind::Rate, Instant::now())).is_some()
    }

    #[test]
    fn a_prefix_is_learned_from_two_paths_and_unlearned_from_one() {
        let [core, search] = ["core", "search"].map(BucketName::of_resource);
        let mut buckets = Buckets::default();
        for (seen, name, asked, expected) in [
            ("/v3/search/code", search, "/v3/search/code", Some(search)),
            ("/v3/search/code", search, "/v3/search/users", None),
            ("/v3/search/issues", search, "/v3/search/users", Some(search)),
            ("/v3/search/issues", search, "/v3/repos/a", None),
            ("/v3/repos/a", core, "/v3/repos/b", None),
            ("/v3/repos/b", core, "/v3/repos/c/issues", Some(core)),
            ("/v3/repos/search", search, "/v3/repos/c", None),
            ("/v3/repos/a", search, "/v3/repos/a", Some(search)),
        ] {
            learn(&mut buckets, seen, name);
            assert_eq!(buckets.name_of(get(asked)), expected, "{asked} after {seen}");
        }
    }

    #[test]
    fn a_server_cannot_make_the_tables_grow_without_end() {
        let mut buckets = Buckets::default();
        for n in 0..10_000 {
            let name = BucketName::of_resource(&(n % 100).to_string());
            assert_eq!(learn(&mut buckets, &format!("/{n}/a"), name), n % 100 < MAX_BUCKETS);
            assert!(buckets.prefixes.len() <= MAX_PREFIXES + MAX_SEGMENTS + 1);
        }
    }

    #[test]
    fn a_policys_name_covers_every_path_until_a_second_is_seen() {
        let policy = |name| {
            let mut name = BucketName::of_resource(name);
            name.may_cover_all = true;
            name
        };
        let mut buckets = Buckets::default();
        learn(&mut buckets, "/a", policy("first"));
        assert!(buckets.find(get("/other")).is_some());
        learn(&mut buckets, "/b", policy("second"));
        assert!(buckets.find(get("/other")).is_none());
        assert_eq!(buckets.limiters().len(), 2);
    }
}
