//! Applies settings so that they can be taken back.
//!
//! A variable of ours records each setting with the value that it replaced. Every run first takes
//! back the last one, so settings never pile up when the MPI or the options change.

use std::collections::BTreeMap;

use super::choices::{self, FORWARDED, LIBFABRIC_NAMES, Setting};

/// The library warns of names that start with `TAGWIRE_` and are not its settings.
const RECORD: &str = "_TAGWIRE_ENV";

pub type Variables = BTreeMap<String, String>;
/// Variables to set, or to unset, in order.
pub type Changes = Vec<(String, Option<String>)>;
/// By name: the value before, the value after, and for a list its separator and our items.
type Record = BTreeMap<String, (Option<String>, String, Option<(char, String)>)>;

/// The variables as they would be without our settings, and the changes that make them so.
pub fn take_back(now: &Variables) -> (Variables, Changes) {
    let mut changes = Changes::new();
    let record = match now.get(RECORD) {
        Some(text) => serde_json::from_str(text).unwrap_or_default(),
        None => unrecorded(now),
    };
    for (name, (before, after, list)) in record {
        // What the user has set since then stays.
        match (now.get(&name), list) {
            (Some(value), _) if *value == after => changes.push((name, before)),
            (Some(value), Some((separator, ours))) => {
                let kept = |item: &&str| {
                    has(before.as_deref().unwrap_or_default(), separator, item)
                        || !has(&ours, separator, item)
                };
                let rest = join(value.split(separator).filter(kept), separator);
                changes.push((name, Some(rest).filter(|rest| !rest.is_empty())));
            }
            _ => {}
        }
    }
    changes.extend(now.get(RECORD).map(|_| (RECORD.into(), None)));
    let mut original = now.clone();
    for (name, value) in changes.clone() {
        match value {
            Some(value) => original.insert(name, value),
            None => original.remove(&name),
        };
    }
    (original, changes)
}

/// The changes that make `settings`, after those of `taking_back` that they leave necessary.
pub fn apply(settings: &[Setting], original: &Variables, taking_back: Changes) -> Changes {
    let (mut made, mut record) = (Changes::new(), Record::new());
    for setting in settings {
        let before = original.get(setting.name);
        let value = match &setting.list {
            None => setting.value.clone(),
            Some(list) => {
                let theirs = before.unwrap_or(&list.default);
                let theirs = (theirs.split(list.separator))
                    .filter(|item| !has(&setting.value, list.separator, item));
                join([&*setting.value].into_iter().chain(theirs), list.separator)
            }
        };
        let entry = (before.cloned(), value.clone(), items_of(setting));
        record.insert(setting.name.into(), entry);
        made.push((setting.name.into(), Some(value)));
    }
    let after = made.iter().cloned();
    let after = after.filter_map(|(name, value)| Some((name, value?)));
    if record != unrecorded(&after.collect()) {
        made.push((RECORD.into(), serde_json::to_string(&record).ok()));
    }
    let mut changes = taking_back;
    changes.retain(|(name, _)| made.iter().all(|(other, _)| name != other));
    changes.extend(made);
    changes
}

/// The settings for any MPI need no record, since they can be recognised.
fn unrecorded(now: &Variables) -> Record {
    let is_ours = |list: &String| list.starts_with(LIBFABRIC_NAMES);
    let is_chosen = now.get("FI_PROVIDER").is_some_and(|name| name == "tagwire");
    let path = now.get("FI_PROVIDER_PATH").filter(|_| is_chosen);
    let Some(path) = path.filter(|_| now.get(FORWARDED).is_some_and(is_ours)) else {
        return Record::new();
    };
    let entry = |setting: Setting| {
        let items = items_of(&setting);
        (setting.name.into(), (None, setting.value, items))
    };
    let provider = path.split(':').next().unwrap_or_default();
    (choices::for_any_mpi(provider).into_iter().map(entry)).collect()
}

fn items_of(setting: &Setting) -> Option<(char, String)> {
    Some((setting.list.as_ref()?.separator, setting.value.clone()))
}

fn has(list: &str, separator: char, item: &str) -> bool {
    list.split(separator).any(|listed| listed == item)
}

fn join<'a>(items: impl Iterator<Item = &'a str>, separator: char) -> String {
    let items: Vec<_> = items.filter(|item| !item.is_empty()).collect();
    items.join(&separator.to_string())
}
