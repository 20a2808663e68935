//! The IETF draft's form: lists of items, in which a state and its policy have the same name.

use std::collections::HashMap;

use http::HeaderMap;
use sfv::{BareItem, Item, List, ListEntry, Parser};

use super::{BucketName, Quota, QuotaPolicy, QuotaWindow};
use crate::retry::wait::Waits;

pub(crate) fn read(quota: &mut Quota, waits: Waits<'_>, state: &str, policy: &str) {
    let states = items(waits.headers, state);
    let policies = items(waits.headers, policy);
    quota.policies.extend(policies.iter().filter(|item| counts_requests(item)).filter_map(
        |item| {
            let requests = parameter(item, "q").or(count(&item.bare_item))?;
            let length = parameter(item, "w")?;
            (requests > 0.0 && length > 0.0).then_some(QuotaPolicy { requests, length })
        },
    ));

    // Of two policies with the same name, the first counts.
    let by_name: HashMap<_, _> = policies.iter().rev().map(|item| (name(item), item)).collect();
    let windows = Vec::from_iter(states.iter().filter_map(|item| {
        let policy = by_name.get(&name(item)).copied();
        let length = policy.and_then(|policy| parameter(policy, "w"));
        let reset = parameter(item, "t").or(parameter(item, "w")).or(length)?;
        let window = QuotaWindow {
            remaining: parameter(item, "r").or(parameter(item, "a"))?,
            reset: waits.of_number(reset).as_secs_f64(),
            length,
            counts_requests: policy.is_none_or(counts_requests),
            refills_to: None,
        };
        Some((window, name(item)))
    }));
    quota.windows.extend(windows.iter().map(|&(window, _)| window));
    quota.bucket =
        quota.bucket.or(BucketName::of_policies(windows.iter().filter_map(|&(_, name)| name)));
}

fn items(headers: &HeaderMap, name: &str) -> Vec<Item> {
    let lists =
        headers.get_all(name).iter().filter_map(|line| Parser::new(line).parse::<List>().ok());
    Vec::from_iter(lists.flatten().filter_map(|entry| match entry {
        ListEntry::Item(item) => Some(item),
        ListEntry::InnerList(_) => None,
    }))
}

fn name(item: &Item) -> Option<&str> {
    let quoted = item.bare_item.as_string().map(|name| name.as_str());
    quoted.or(item.bare_item.as_token().map(|name| name.as_str()))
}

fn counts_requests(policy: &Item) -> bool {
    let unit = policy.params.get("qu").and_then(BareItem::as_string);
    unit.is_none_or(|unit| unit.as_str() == "requests")
}

fn parameter(item: &Item, name: &str) -> Option<f64> {
    count(item.params.get(name)?)
}

fn count(item: &BareItem) -> Option<f64> {
    let whole = item.as_integer().map(|count| i64::from(count) as f64);
    whole.or(item.as_decimal().map(f64::from)).filter(|&count| count >= 0.0)
}
