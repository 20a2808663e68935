//! The folders of `src/` import each other one way.

use std::fs;
use std::path::Path;

/// A folder may use only those before it.
const ORDER: &str = "util report idempotency transport retry telemetry state breaker limit budget \
    auth balance config target scope call client oauth2 replicas transfer testing webhooks outbox";

#[test]
fn no_folder_uses_one_above_it() {
    let order = Vec::from_iter(ORDER.split_whitespace());
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_name().unwrap().to_str().unwrap();
        if path.is_dir() && name != "bin" {
            let place = order.iter().position(|folder| *folder == name);
            check(&path, &order[..=place.unwrap_or_else(|| panic!("add `{name}` to ORDER"))]);
        }
    }
}

fn check(path: &Path, allowed: &[&str]) {
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .for_each(|entry| check(&entry.unwrap().path(), allowed));
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.lines().take_while(|line| *line != "mod tests {");
    for line in code.filter(|line| !line.trim_start().starts_with("//")) {
        for used in line.split("crate::").skip(1) {
            let names = match used.strip_prefix('{') {
                Some(list) => Vec::from_iter(list.split(", ")),
                None => vec![used],
            };
            for name in names {
                let folder = name.split(|c: char| !c.is_alphanumeric()).next().unwrap();
                assert!(allowed.contains(&folder), "{} may not use `{folder}`", path.display());
            }
        }
    }
}
