//! Finding the most specific pattern that matches a path.
//!
//! Patterns are stored as a tree with one level for each segment. At each level the search tries
//! the literal branch, then the parameters, then a `{*rest}`, and goes back if a branch leads to no
//! match. So the first match is the most specific one, whatever order the patterns were added in.
//! The cost depends on the length of the path, and hardly on the number of patterns.

use std::collections::HashMap;

use smallvec::SmallVec;

use crate::config::pattern::{Parameter, Segment};

pub(crate) struct PathTree<T> {
    literals: HashMap<Box<str>, Self>,
    /// The most specific first.
    parameters: Vec<(Parameter, Self)>,
    /// The values of the patterns that end at this node. With thousands of routes, a search costs
    /// mostly its cache misses, so the usual single value is stored in the node.
    exact: SmallVec<[T; 1]>,
    /// The values of the patterns that have a `{*rest}` at this node.
    rest: Vec<T>,
}

impl<T> PathTree<T> {
    /// Among values with the same pattern, the one that was inserted first is tried first.
    pub(crate) fn insert(&mut self, pattern: &[Segment], value: T) {
        match pattern {
            [] => self.exact.push(value),
            [Segment::Rest, ..] => self.rest.push(value),
            [Segment::Literal(text), tail @ ..] => {
                self.literals.entry(text.clone()).or_default().insert(tail, value);
            }
            [Segment::Parameter(new), tail @ ..] => {
                let branches = &mut self.parameters;
                let known = branches.iter().position(|(other, _)| other == new);
                let index = known.unwrap_or_else(|| {
                    let specificity = new.specificity();
                    branches.partition_point(|(other, _)| other.specificity() > specificity)
                });
                if known.is_none() {
                    branches.reserve_exact(1);
                    branches.insert(index, (new.clone(), Self::default()));
                }
                branches[index].1.insert(tail, value);
            }
        }
    }

    /// The best value that `accept` takes, and the part of `path` that its `{*rest}` matched.
    ///
    /// Empty segments are skipped, so a last slash or a doubled one makes no difference.
    pub(crate) fn find<'p>(
        &self,
        path: &'p str,
        accept: &impl Fn(&T) -> bool,
    ) -> Option<(&T, &'p str)> {
        let path = path.trim_start_matches('/');
        let first_of = |values| <[T]>::iter(values).find(|value| accept(value));
        let deeper = if path.is_empty() {
            first_of(&self.exact).map(|value| (value, path))
        } else {
            let end = path.bytes().position(|byte| byte == b'/').unwrap_or(path.len());
            let (segment, tail) = path.split_at(end);
            self.literals.get(segment).and_then(|branch| branch.find(tail, accept)).or_else(|| {
                let mut matching =
                    self.parameters.iter().filter(|(parameter, _)| parameter.matches(segment));
                matching.find_map(|(_, branch)| branch.find(tail, accept))
            })
        };
        deeper.or_else(|| Some((first_of(&self.rest)?, path)))
    }
}

impl<T> Default for PathTree<T> {
    fn default() -> Self {
        let (literals, parameters, exact, rest) = Default::default();
        Self { literals, parameters, exact, rest }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::pattern::Pattern;

    const PATTERNS: [&str; 9] = [
        "/",
        "/leads",
        "/leads/new",
        "/leads/{id}",
        "/leads/{id}.json",
        "/leads/v{id}.json",
        "/leads/{id}/report",
        "/{any}/new/draft",
        "/files/{*rest}",
    ];

    fn tree(patterns: impl Iterator<Item = &'static str>) -> PathTree<&'static str> {
        let mut tree = PathTree::default();
        patterns.for_each(|text| tree.insert(&Pattern::from(text).segments.unwrap(), text));
        tree
    }

    #[test]
    fn the_most_specific_pattern_wins_in_any_order() {
        for tree in [tree(PATTERNS.into_iter()), tree(PATTERNS.into_iter().rev())] {
            for (path, expected) in [
                ("", Some("/")),
                ("/leads/", Some("/leads")),
                ("//leads//new", Some("/leads/new")),
                ("/leads/7", Some("/leads/{id}")),
                ("/leads/7.json", Some("/leads/{id}.json")),
                ("/leads/v7.json", Some("/leads/v{id}.json")),
                ("/leads/.json", Some("/leads/{id}")),
                ("/leads/new/report", Some("/leads/{id}/report")),
                ("/leads/new/draft", Some("/{any}/new/draft")),
                ("/files", Some("/files/{*rest}")),
                ("/files/new/draft", Some("/files/{*rest}")),
                ("/leads/7/notes", None),
                ("/leadsx", None),
                ("/Leads", None),
            ] {
                let found = tree.find(path, &|_| true).map(|(pattern, _)| *pattern);
                assert_eq!(found, expected, "{path}");
            }
        }
    }

    #[test]
    fn a_value_that_is_not_accepted_gives_way_to_the_next_best() {
        let tree = tree(PATTERNS.into_iter());
        let found = tree.find("/leads/new", &|pattern| *pattern != "/leads/new");
        assert_eq!(found, Some((&"/leads/{id}", "")));
    }

    #[test]
    fn the_rest_of_the_path_is_given() {
        assert_eq!(tree(PATTERNS.into_iter()).find("/files/a/b", &|_| true).unwrap().1, "a/b");
    }
}
