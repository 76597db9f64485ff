//! Doubly linked lists that share one slab, for O(1) removal from the middle by index.

use slab::Slab;

/// Names an element of an [`Arena`]. It is reused once the element is removed.
pub type Index = u32;

const END: Index = Index::MAX;

/// The two ends of one list. Its elements live in an [`Arena`].
#[derive(Clone, Copy)]
pub struct List {
    first: Index,
    last: Index,
}

impl Default for List {
    fn default() -> Self {
        Self { first: END, last: END }
    }
}

impl List {
    pub fn first(&self) -> Option<Index> {
        (self.first != END).then_some(self.first)
    }

    pub fn last(&self) -> Option<Index> {
        (self.last != END).then_some(self.last)
    }

    pub fn is_empty(&self) -> bool {
        self.first == END
    }
}

struct Node<T> {
    value: T,
    previous: Index,
    next: Index,
}

pub struct Arena<T>(Slab<Node<T>>);

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self(Slab::new())
    }
}

impl<T> Arena<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn reserve(&mut self, additional: usize) {
        self.0.reserve(additional);
    }

    pub fn get(&self, index: Index) -> Option<&T> {
        self.0.get(index as usize).map(|node| &node.value)
    }

    /// Every element of every list, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (Index, &T)> {
        self.0.iter().map(|(index, node)| (index as Index, &node.value))
    }

    /// The elements of one list, in order.
    pub fn walk(&self, list: List) -> impl Iterator<Item = &T> {
        let node = |index: Index| self.0.get(index as usize);
        std::iter::successors(node(list.first), move |each| node(each.next)).map(|each| &each.value)
    }

    #[inline(always)]
    pub fn push(&mut self, list: &mut List, value: T) -> Index {
        let index = self.0.insert(Node { value, previous: list.last, next: END }) as Index;
        self.append(list, index);
        index
    }

    /// Removes an element, which must be in `list`.
    #[inline(always)]
    pub fn remove(&mut self, list: &mut List, index: Index) -> T {
        let Node { value, previous, next } = self.0.remove(index as usize);
        self.bridge(list, previous, next);
        value
    }

    #[inline]
    pub fn pop(&mut self, list: &mut List) -> Option<T> {
        list.first().map(|index| self.remove(list, index))
    }

    /// Moves an element to the back of another list. It keeps its index.
    pub fn transfer(&mut self, from: &mut List, to: &mut List, index: Index) {
        let node = &mut self.0[index as usize];
        let (previous, next) = (node.previous, node.next);
        (node.previous, node.next) = (to.last, END);
        self.bridge(from, previous, next);
        self.append(to, index);
    }

    #[inline(always)]
    fn append(&mut self, list: &mut List, index: Index) {
        match list.last {
            END => list.first = index,
            last => self.0[last as usize].next = index,
        }
        list.last = index;
    }

    /// Joins the two neighbours of an element that has gone.
    #[inline(always)]
    fn bridge(&mut self, list: &mut List, previous: Index, next: Index) {
        match previous {
            END => list.first = next,
            _ => self.0[previous as usize].next = next,
        }
        match next {
            END => list.last = previous,
            _ => self.0[next as usize].previous = previous,
        }
    }
}

impl<T> std::ops::Index<Index> for Arena<T> {
    type Output = T;

    fn index(&self, index: Index) -> &T {
        &self.0[index as usize].value
    }
}

impl<T> std::ops::IndexMut<Index> for Arena<T> {
    fn index_mut(&mut self, index: Index) -> &mut T {
        &mut self.0[index as usize].value
    }
}

/// An index that notices reuse: the index in the low half, a serial number in the high half.
/// It is signed, since Python converts those faster.
pub type Id = i64;

pub(crate) fn id(index: Index, serial: u32) -> Id {
    i64::from(serial) << 32 | i64::from(index)
}

pub(crate) fn split(id: Id) -> (Index, u32) {
    (id as Index, (id >> 32) as u32)
}
