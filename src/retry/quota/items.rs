//! The IETF draft's form: lists of items, in which a state and its policy have the same name.

use std::collections::HashMap;
use std::convert::Infallible;

use http::HeaderMap;
use sfv::visitor::{
    EntryVisitor, Ignored, InnerListVisitor, ItemVisitor, ListVisitor, ParameterVisitor,
};
use sfv::{BareItemFromInput as BareItem, KeyRef, Parser};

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

/// A line that is not valid gives no items.
fn items<'a>(headers: &'a HeaderMap, name: &str) -> Vec<Item<'a>> {
    let parse = |line| Parser::new(line).parse_list_with_visitor(Items::default()).ok();
    headers.get_all(name).iter().filter_map(parse).flatten().collect()
}

fn name<'a>(item: &'a Item) -> Option<&'a str> {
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

struct Item<'a> {
    bare_item: BareItem<'a>,
    params: HashMap<&'a str, BareItem<'a>>,
}

/// Collects the items of a list, and skips its inner lists. sfv's own `List` would do the same, but
/// it adds three crates to the build.
#[derive(Default)]
struct Items<'a>(Vec<Item<'a>>);

impl<'a> ListVisitor<'a> for Items<'a> {
    type Out = Vec<Item<'a>>;
    type Error = Infallible;

    fn entry(&mut self) -> Result<impl EntryVisitor<'a>, Infallible> {
        Ok(self)
    }

    fn finish(self) -> Result<Self::Out, Infallible> {
        Ok(self.0)
    }
}

impl<'a> EntryVisitor<'a> for &mut Items<'a> {
    type Error = Infallible;

    fn item(self) -> Result<impl ItemVisitor<'a>, Infallible> {
        Ok(self)
    }

    fn inner_list(self) -> Result<impl InnerListVisitor<'a>, Infallible> {
        Ok(Ignored)
    }
}

impl<'a> ItemVisitor<'a> for &mut Items<'a> {
    type Out = Option<()>;
    type Error = Infallible;

    fn bare_item(
        self,
        bare_item: BareItem<'a>,
    ) -> Result<impl ParameterVisitor<'a, Out = Self::Out>, Infallible> {
        self.0.push(Item { bare_item, params: HashMap::new() });
        Ok(self.0.last_mut())
    }
}

impl<'a> ParameterVisitor<'a> for &mut Item<'a> {
    type Out = ();
    type Error = Infallible;

    fn parameter(&mut self, key: &'a KeyRef, value: BareItem<'a>) -> Result<(), Infallible> {
        self.params.insert(key.as_str(), value);
        Ok(())
    }

    fn finish(self) -> Result<(), Infallible> {
        Ok(())
    }
}
