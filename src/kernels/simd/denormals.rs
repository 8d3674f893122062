//! Whether this thread's arithmetic takes denormal floats for zero, as TensorFlow's kernels do.
//!
//! Compilers assume that nobody changes that mode, and may move arithmetic across the switch. They
//! cannot move a read of memory across it, and that is how every kernel gets its operands.

use std::marker::PhantomData;

/// The bits of the floating-point control register that say what becomes of denormals.
#[derive(Clone, Copy, PartialEq)]
pub struct Denormals(u64);

/// Puts the thread's earlier mode back when it is dropped.
#[must_use]
pub struct DenormalsGuard {
    earlier: Denormals,
    /// The mode belongs to one thread.
    _not_send: PhantomData<*const ()>,
}

impl Denormals {
    /// Denormal operands and results are zero.
    pub const FLUSHED: Self = Self(register::FLUSH);
    /// The default of every thread, which users' code expects.
    pub const KEPT: Self = Self(0);

    #[inline]
    pub fn current() -> Self {
        Self(register::read() & register::FLUSH)
    }

    #[inline]
    pub fn enter(self) -> DenormalsGuard {
        DenormalsGuard { earlier: self.replace(), _not_send: PhantomData }
    }

    #[inline]
    fn replace(self) -> Self {
        let bits = register::read();
        let earlier = Self(bits & register::FLUSH);
        if earlier != self {
            register::write(bits & !register::FLUSH | self.0);
        }
        earlier
    }
}

impl Drop for DenormalsGuard {
    #[inline]
    fn drop(&mut self) {
        self.earlier.replace();
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// MXCSR's flush-to-zero and denormals-are-zero.
    pub const FLUSH: u64 = 1 << 15 | 1 << 6;

    #[inline]
    pub fn read() -> u64 {
        let mut bits = 0u32;
        // SAFETY: it writes these four bytes and nothing else.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits.into()
    }

    #[inline]
    pub fn write(bits: u64) {
        // SAFETY: the value is the register's own but for two bits that every x86-64 processor has.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &(bits as u32), options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// FPCR's flush-to-zero, which covers operands too.
    pub const FLUSH: u64 = 1 << 24;

    #[inline]
    pub fn read() -> u64 {
        let bits;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nomem, nostack, preserves_flags)) };
        bits
    }

    #[inline]
    pub fn write(bits: u64) {
        // SAFETY: the value is the register's own but for a bit that every such processor has.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack, preserves_flags)) };
    }
}

/// TensorFlow keeps denormals on other processors too.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub const FLUSH: u64 = 0;

    pub fn read() -> u64 {
        0
    }

    pub fn write(_: u64) {}
}
