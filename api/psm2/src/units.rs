//! The host's Omni-Path cards, which PSM2 calls units.

pub(crate) struct Unit {
    pub lid: u16,
    pub is_active: bool,
    pub contexts: u32,
    pub free_contexts: u32,
}

#[cfg(target_os = "linux")]
pub(crate) fn cards() -> Vec<Unit> {
    let cards = tagwire::raw::hfi1_units().into_iter();
    let described = cards.map(|card| Unit {
        lid: card.lid,
        is_active: card.link_is_up && card.lid != 0,
        contexts: card.contexts,
        free_contexts: card.free_contexts,
    });
    described.collect()
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn cards() -> Vec<Unit> {
    Vec::new()
}

/// Programs give up if there is no unit, so without a card one stands for our other devices. They
/// limit its contexts only by memory and descriptors.
pub(crate) fn units() -> Vec<Unit> {
    let mut units = cards();
    if units.is_empty() {
        units.push(Unit {
            lid: 0,
            is_active: true,
            contexts: 256,
            free_contexts: 256,
        });
    }
    units
}
