//! One matrix of a layer, with the names that checkpoints give it.

/// A matrix, or the same matrix of all of a layer's experts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Matrix {
    /// The names that its block may have, between spaces. The first is the usual one.
    pub block: &'static str,
    /// The same, for its name within the block.
    pub name: &'static str,
    pub parameters: u128,
    pub role: Role,
    pub split: Split,
}

/// What a quantization does with a matrix that it does not name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Linear,
    Expert,
    /// Tables, routers, norms and convolutions, which are left as they are.
    Plain,
}

/// How tensor parallelism divides a matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Split {
    Evenly,
    /// As the layer's KV heads are.
    WithKv,
    Never,
}

impl Matrix {
    /// A linear layer that ranks divide evenly.
    pub fn new(block: &'static str, name: &'static str, parameters: u128) -> Self {
        Self { block, name, parameters, role: Role::Linear, split: Split::Evenly }
    }

    pub fn role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub fn split(self, split: Split) -> Self {
        Self { split, ..self }
    }
}
