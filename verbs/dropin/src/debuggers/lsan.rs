//! LeakSanitizer, which is part of AddressSanitizer, would count as lost what only xroce's threads hold, in a
//! forked child that does not have them. The objects that a program makes and forgets still count.

weak_functions! {
    XROCE_LSAN:
    __lsan_disable();
    __lsan_enable();
}

pub(super) fn is_present() -> bool {
    XROCE_LSAN.__lsan_disable.is_some()
}

/// Runs `work`, whose allocations are xroce's own and never count as leaks.
pub(crate) fn lasting<T>(work: impl FnOnce() -> T) -> T {
    XROCE_LSAN.__lsan_disable.inspect(|disable| disable());
    let outcome = work();
    XROCE_LSAN.__lsan_enable.inspect(|enable| enable());
    outcome
}
