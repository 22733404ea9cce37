//! Compiles a loop once for each instruction set, and picks the widest that the processor has.

pub(super) trait Vectorised {
    /// `CLMUL` is how many bytes the processor's carry-less multiplication takes at once, or 0 if it has
    /// none. Implementations are `#[inline(always)]`, to take on their caller's set.
    unsafe fn run<const CLMUL: usize>(&self) -> u64;
}

/// # Safety
/// As for the work's own `run`.
pub(super) unsafe fn dispatch(work: &impl Vectorised) -> u64 {
    // SAFETY: the caller's obligations.
    unsafe { Set::available().next().expect("the baseline always is").on(work) }
}

/// A set that has been detected.
#[derive(Clone, Copy)]
pub(super) struct Set(Kind);

#[derive(Clone, Copy)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Vpclmul,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2Vpclmul,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Pmull,
    Baseline,
}

impl Set {
    /// The widest comes first.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let wide = {
            let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("pclmulqdq");
            let avx512 =
                avx2 && is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512dq");
            let vpclmul = avx2 && is_x86_feature_detected!("vpclmulqdq");
            [
                (avx512 && vpclmul, Kind::Vpclmul),
                (avx512, Kind::Avx512),
                (vpclmul, Kind::Avx2Vpclmul),
                (avx2, Kind::Avx2),
            ]
        };
        #[cfg(target_arch = "aarch64")]
        let wide = [(std::arch::is_aarch64_feature_detected!("aes"), Kind::Pmull)];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let wide = [];
        let all = wide.into_iter().chain([(true, Kind::Baseline)]);
        all.filter_map(|(detected, kind)| detected.then_some(Self(kind)))
    }

    /// # Safety
    /// As for the work's own `run`.
    pub unsafe fn on(self, work: &impl Vectorised) -> u64 {
        // SAFETY: the caller's obligations, and the set was detected.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Kind::Vpclmul => with_vpclmul(work),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512 => with_avx512(work),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2Vpclmul => with_avx2_vpclmul(work),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2 => with_avx2(work),
                #[cfg(target_arch = "aarch64")]
                Kind::Pmull => with_pmull(work),
                Kind::Baseline => work.run::<0>(),
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512dq,pclmulqdq,vpclmulqdq")]
unsafe fn with_vpclmul(work: &impl Vectorised) -> u64 {
    // SAFETY: the caller's obligations, and the instructions are enabled.
    unsafe { work.run::<64>() }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512dq,pclmulqdq")]
unsafe fn with_avx512(work: &impl Vectorised) -> u64 {
    // SAFETY: the caller's obligations, and the instructions are enabled.
    unsafe { work.run::<16>() }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,pclmulqdq,vpclmulqdq")]
unsafe fn with_avx2_vpclmul(work: &impl Vectorised) -> u64 {
    // SAFETY: the caller's obligations, and the instructions are enabled.
    unsafe { work.run::<32>() }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,pclmulqdq")]
unsafe fn with_avx2(work: &impl Vectorised) -> u64 {
    // SAFETY: the caller's obligations, and the instructions are enabled.
    unsafe { work.run::<16>() }
}

/// Rust counts PMULL as a part of `aes`.
#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "aes")]
unsafe fn with_pmull(work: &impl Vectorised) -> u64 {
    // SAFETY: the caller's obligations, and the instruction is enabled.
    unsafe { work.run::<16>() }
}
