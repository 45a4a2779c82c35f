//! Which units to try, and in what order.

use std::cmp::Reverse;

use tagwire_core::{Result, error};
use tagwire_devices::hfi1::Units;

use super::Unit;
use crate::placement::Placement;

/// The usable units that are `wanted`, best first. There is at least one.
pub(super) fn candidates(
    present: &[Unit],
    wanted: &Units,
    placement: Placement,
) -> Result<Vec<Unit>> {
    if present.is_empty() {
        return Err(error!(
            Unsupported,
            "no Omni-Path card was found; if one is fitted, load the hfi1 module, and keep udev \
             from renaming it (it must be called hfi1_0)"
        ));
    }
    if let Units::Listed(numbers) = wanted {
        return numbers
            .iter()
            .map(|number| named(present, *number))
            .collect();
    }
    let mut usable = present.to_vec();
    usable.retain(|unit| unit.check().is_ok());
    if usable.is_empty() {
        present[0].check()?;
    }
    if *wanted == Units::All {
        // Every node then has its first rail on the same fabric.
        usable.sort_by_key(|unit| unit.subnet);
        return Ok(usable);
    }
    let is_far = |unit: &Unit| unit.numa_node != placement.numa_node;
    usable.sort_by_key(is_far);
    for group in usable.chunk_by_mut(|a, b| is_far(a) == is_far(b)) {
        // Preferring the least used makes a round robin with no counter to share. The turn
        // separates processes that look at the same moment.
        group.rotate_left(placement.turn as usize % group.len());
        group.sort_by_key(|unit| Reverse(unit.free_contexts));
    }
    Ok(usable)
}

fn named(present: &[Unit], number: u32) -> Result<Unit> {
    let Some(unit) = present.iter().find(|unit| unit.number == number) else {
        let last = present.len() - 1;
        return Err(error!(
            Invalid,
            "TAGWIRE_HFI1_UNIT or TAGWIRE_HFI1_RAILS names unit {number}, but the last is {last}"
        ));
    };
    unit.check().map(|()| unit.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Units 1 and 2 are on NUMA node 1, and later units are on earlier subnets.
    fn three() -> Vec<Unit> {
        let unit = |number| Unit {
            number,
            link_is_up: true,
            lid: 7,
            subnet: 9 - u64::from(number),
            contexts: 8,
            free_contexts: 8,
            numa_node: Some(number.min(1)),
        };
        (0..3).map(unit).collect()
    }

    fn order(units: &[Unit], wanted: Units, node: u32, turn: u32) -> Result<Vec<u32>, String> {
        let numa_node = Some(node);
        let found = candidates(units, &wanted, Placement { numa_node, turn });
        let found = found.map_err(|error| error.to_string())?;
        Ok(found.iter().map(|unit| unit.number).collect())
    }

    #[test]
    fn near_units_come_first_and_take_turns() {
        let mut units = three();
        assert_eq!(order(&units, Units::Any, 0, 0).unwrap(), [0, 1, 2]);
        assert_eq!(order(&units, Units::Any, 1, 0).unwrap(), [1, 2, 0]);
        assert_eq!(order(&units, Units::Any, 1, 1).unwrap(), [2, 1, 0]);
        let picks = [0; 6].map(|turn| {
            let picked = order(&units, Units::Any, 1, turn).unwrap()[0];
            units[picked as usize].free_contexts -= 1;
            picked
        });
        assert_eq!(picks, [1, 2, 1, 2, 1, 2]);
    }

    #[test]
    fn rails_are_the_usable_units_by_subnet_prefix() {
        let mut units = three();
        assert_eq!(order(&units, Units::All, 0, 0).unwrap(), [2, 1, 0]);
        units[1].lid = 0;
        assert_eq!(order(&units, Units::All, 0, 0).unwrap(), [2, 0]);
    }

    #[test]
    fn a_refusal_says_what_to_do() {
        let mut units = three();
        (units[0].link_is_up, units[1].lid, units[2].free_contexts) = (false, 0, 0);
        let advice = ["cable", "manager", "num_user_contexts", "the last is 2"];
        for (number, advice) in (0..).zip(advice) {
            let wanted = Units::Listed([number].into());
            assert!(order(&units, wanted, 0, 0).unwrap_err().contains(advice));
        }
        assert!(
            order(&units, Units::Any, 0, 0)
                .unwrap_err()
                .contains("cable")
        );
        assert!(
            order(&[], Units::All, 0, 0)
                .unwrap_err()
                .contains("no Omni-Path card")
        );
    }
}
