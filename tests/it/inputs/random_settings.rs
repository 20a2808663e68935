//! Random settings, compared with a simple model of what they mean.

use rand::RngExt;
use rand::rngs::StdRng;
use reqwest_resilience::{Api as NamedApi, Route};

use super::{cases, pick};
use crate::support::*;

/// The most specific first.
const SEGMENTS: [&str; 7] = ["a", "ab", "a{x}", "{x}b", "{x}", "", "{*rest}"];

fn some_of(rng: &mut StdRng, items: &[&'static str]) -> Vec<&'static str> {
    (0..rng.random_range(0..4)).map(|_| pick(rng, items)).collect()
}

fn matches(pattern: &[&str], path: &[&str]) -> bool {
    match (pattern, path) {
        (["{*rest}"], _) | ([""], []) => true,
        ([first, pattern @ ..], [segment, path @ ..]) => {
            let fits = first.split_once("{x}").map_or(first == segment, |(prefix, suffix)| {
                segment.len() > prefix.len() + suffix.len()
                    && segment.starts_with(prefix)
                    && segment.ends_with(suffix)
            });
            fits && matches(pattern, path)
        }
        _ => false,
    }
}

/// Each level may name a header for idempotency keys, so the server sees which level has won.
#[tokio::test(start_paused = true)]
async fn a_request_takes_its_most_specific_route_and_then_the_levels_above() {
    for mut rng in cases(100) {
        let patterns = (0..12).map(|_| {
            let start = some_of(&mut rng, &SEGMENTS[..5]);
            [start, vec![pick(&mut rng, &SEGMENTS[5..])]].concat()
        });
        let mut patterns = Vec::from_iter(patterns);
        let api = Api::script([ok()]);
        let mut named = NamedApi::new("api", api.at("/v1"));
        let mut above = "idempotency-key";
        if rng.random() {
            (named, above) = (named.idempotency_header("of-api".parse().unwrap()), "of-api");
        }
        let mut routes = Vec::<(Vec<&str>, String)>::new();
        while let Some(pattern) = patterns.pop() {
            patterns.retain(|other| *other != pattern);
            let mut route = Route::new(format!("/{}", pattern.join("/")));
            let mut header = above.to_owned();
            if rng.random_bool(0.8) {
                header = format!("of-route-{}", routes.len());
                route = route.idempotency_header(header.parse().unwrap());
            }
            named = named.route(route);
            routes.push((pattern, header));
        }
        let rank = |segment: &&str| SEGMENTS.iter().position(|known| known == segment);
        routes.sort_by_key(|(pattern, _)| Vec::from_iter(pattern.iter().map(rank)));

        let client = api.client(quick().idempotency_keys(true).api(named));
        for index in 0..20 {
            let path = some_of(&mut rng, &["a", "ab", "abb", "b", "cb"]);
            let url = api.at(&format!("/v1/{}", path.join(pick(&mut rng, &["/", "//"]))));
            client.post(url).send().await.unwrap();
            let best = routes.iter().find(|(pattern, _)| matches(pattern, &path));
            let expected = best.map_or(above, |(_, header)| header);
            assert_ne!(api.headers(expected)[index], "-", "{path:?} in {routes:?}");
        }
    }
}

#[cfg(feature = "serde")]
#[test]
fn a_file_in_any_spelling_means_what_the_code_does_and_survives_a_round_trip() {
    use std::time::Duration;

    use reqwest_resilience::{Backoff, Config, Hedge, RateLimit, Repeat};
    use serde_json::{Value, json, to_value};

    fn in_any_case(rng: &mut StdRng, text: &str) -> Value {
        let letters = text.chars().map(|c| if rng.random() { c.to_ascii_uppercase() } else { c });
        String::from_iter(letters).into()
    }

    fn duration(rng: &mut StdRng) -> (Duration, Value) {
        let units = [("h", 3_600_000), (" min", 60_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
        let (mut total, mut text) = (0, String::new());
        for _ in 0..rng.random_range(1..4) {
            let ((unit, millis), count) = (pick(rng, &units), rng.random_range(0..5000));
            let has_half = millis > 1 && rng.random();
            total += count * millis + u64::from(has_half) * millis / 2;
            text += &format!("{count}{}{unit} ", if has_half { ".5" } else { "" });
        }
        (ms(total), in_any_case(rng, &text))
    }

    fn number(rng: &mut StdRng) -> (u32, Value) {
        let number = rng.random::<u32>() >> rng.random_range(0..32);
        let forms = [json!(number), json!(f64::from(number)), json!(format!(" {number} "))];
        (number, pick(rng, &forms.each_ref()).clone())
    }

    for mut rng in cases(300) {
        let rng = &mut rng;
        let [deadline, period, first, second] = [(); 4].map(|()| duration(rng));
        let [attempts, requests] = [(); 2].map(|()| number(rng));
        let flag = pick(rng, &[(true, "yes"), (true, "on"), (false, "false"), (false, "0")]);
        let repeat = pick(rng, &[(Repeat::Never, "never"), (Repeat::IfRejected, "if_rejected")]);
        let percentile = rng.random_range(50.0..100.0);
        let in_code = Config::new()
            .deadline(deadline.0)
            .no_read_timeout()
            .max_attempts(attempts.0)
            .rate_limit(RateLimit::per_period(requests.0, period.0))
            .backoff(Backoff::schedule([first.0, second.0]))
            .hedge(Hedge::percentile(percentile))
            .kill_switch(flag.0)
            .repeat(repeat.0);
        let off = pick(rng, &["off", "none", "no"]);
        let file = json!({
            "deadline": deadline.1,
            "read_timeout": in_any_case(rng, off),
            "max_attempts": attempts.1,
            "rate_limit": { "requests": requests.1, "per": period.1 },
            "backoff": [first.1, second.1],
            "hedge": { "percentile": percentile },
            "kill_switch": in_any_case(rng, flag.1),
            "repeat": in_any_case(rng, repeat.1),
        });
        let read: Config = serde_json::from_value(file.clone()).unwrap();
        let read_again: Config = toml::from_str(&toml::to_string(&read).unwrap()).unwrap();
        // `Debug` does not go through the code that writes a file.
        assert_eq!(format!("{read:?}"), format!("{in_code:?}"), "{file}");
        assert_eq!(to_value(read_again).unwrap(), to_value(in_code).unwrap(), "{file}");
    }
}
