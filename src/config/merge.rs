//! Matching the items of two lists, such as the APIs of a `Config` and those of the code.

/// A test of whether two items are versions of the same thing.
pub(crate) type IsSame<T> = fn(&T, &T) -> bool;

/// For each `new` item, the index of the `old` one that it is a version of. The `tests` are tried
/// in order, and no old item is used twice.
pub(crate) fn pair_up<T>(new: &[T], old: &[T], tests: &[IsSame<T>]) -> Vec<Option<usize>> {
    let mut pairs = vec![None; new.len()];
    let mut is_used = vec![false; old.len()];
    for is_same in tests {
        for (item, pair) in new.iter().zip(&mut pairs).filter(|(_, pair)| pair.is_none()) {
            *pair = (0..old.len()).find(|&index| !is_used[index] && is_same(item, &old[index]));
            if let Some(index) = *pair {
                is_used[index] = true;
            }
        }
    }
    pairs
}

/// Each of `own`, combined with its version in `code` if there is one, and then the rest of `code`.
/// So an item keeps the index that it has in the file, which errors use to name it.
pub(crate) fn merge<T: Clone>(
    own: &[T],
    code: &[T],
    tests: &[IsSame<T>],
    combine: fn(&T, &T) -> T,
) -> Vec<T> {
    let pairs = pair_up(own, code, tests);
    let combined = own.iter().zip(&pairs).map(|(item, pair)| match *pair {
        Some(index) => combine(item, &code[index]),
        None => item.clone(),
    });
    combined.chain(unpaired(code, &pairs).cloned()).collect()
}

/// The `old` items that [`pair_up`] did not use.
pub(crate) fn unpaired<'a, T>(
    old: &'a [T],
    pairs: &[Option<usize>],
) -> impl Iterator<Item = &'a T> {
    old.iter().enumerate().filter(|(index, _)| !pairs.contains(&Some(*index))).map(|(_, item)| item)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_earlier_test_wins_and_no_item_is_used_twice() {
        let tests: [IsSame<String>; 2] = [|a, b| a[..1] == b[..1], |a, b| a[1..] == b[1..]];
        let [own, code] =
            [["c1", "a2", "d3"], ["a1", "b3", "e5"]].map(|items| items.map(String::from));
        let merged = merge(&own, &code, &tests, |own, code| format!("{own} over {code}"));
        assert_eq!(merged, ["c1", "a2 over a1", "d3 over b3", "e5"]);
    }
}
