pub(super) mod case;
mod cpu;
mod gpu;
