//! How much one batch may hold.

#[derive(Clone, Copy, Debug)]
pub struct Caps {
    pub size: usize,
    pub weight: f64,
    /// Whether every item of a batch weighs as much as its heaviest.
    pub padded: bool,
    /// Whether `size` changes over time, so that batches cut earlier may now be joined.
    pub adaptive: bool,
}

/// How much one batch holds.
#[derive(Clone, Copy, Default)]
pub struct Fill {
    pub size: usize,
    sum: f64,
    /// After [`Self::without`], this may be too high.
    heaviest: f64,
}

impl Fill {
    #[inline]
    pub fn with(self, weight: f64) -> Self {
        Self { size: self.size + 1, sum: self.sum + weight, heaviest: self.heaviest.max(weight) }
    }

    #[inline]
    pub fn without(self, weight: f64) -> Self {
        Self { size: self.size - 1, sum: self.sum - weight, ..self }
    }

    #[inline]
    pub fn is_heaviest(self, weight: f64) -> bool {
        weight >= self.heaviest
    }

    #[inline]
    pub fn weight(self, padded: bool) -> f64 {
        if padded { self.heaviest * self.size as f64 } else { self.sum }
    }
}

impl FromIterator<f64> for Fill {
    fn from_iter<I: IntoIterator<Item = f64>>(weights: I) -> Self {
        weights.into_iter().fold(Self::default(), Self::with)
    }
}

impl Caps {
    /// An empty batch takes any item, which is how one heavier than the cap travels alone.
    #[inline]
    pub fn has_room(&self, fill: Fill, weight: f64) -> bool {
        fill.size == 0
            || (fill.size < self.size && fill.with(weight).weight(self.padded) <= self.weight)
    }

    /// Whether there is no point in waiting for another item.
    #[inline]
    pub fn is_full(&self, fill: Fill) -> bool {
        fill.weight(self.padded) >= self.weight || !self.has_room(fill, 0.0)
    }
}
