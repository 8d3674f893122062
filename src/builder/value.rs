//! Typed references to what a function computes.

use std::marker::PhantomData;

use uuid::Uuid;

use crate::tensor::{DType, Element};

/// One output of one node of one builder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    pub(super) builder: Uuid,
    pub(super) node: usize,
    pub(super) output: usize,
}

/// A tensor of `T` that a function will compute.
#[derive(Debug)]
pub struct Value<T>(pub(super) Source, PhantomData<T>);

/// A variable that holds a tensor of `T`.
#[derive(Debug)]
pub struct Variable<T>(pub(super) Source, PhantomData<T>);

/// What an op takes, or a loop or branch carries: a [`Value`] or a [`Variable`], or a tuple, array
/// or `Vec` of them.
pub trait Values: Flatten {}

impl<V: Flatten> Values for V {}

/// The sealed half of [`Values`].
pub trait Flatten: Sized {
    fn flatten(&self, into: &mut Vec<(Source, DType)>);

    /// Returns values of the same types, with the sources that `next` gives.
    fn replace(&self, next: &mut dyn FnMut() -> Source) -> Self;

    fn sources(&self) -> Vec<(Source, DType)> {
        let mut sources = Vec::new();
        self.flatten(&mut sources);
        sources
    }
}

macro_rules! references {
    ($($name:ident: $dtype:expr),+) => {$(
        impl<T> $name<T> {
            pub(super) fn new(source: Source) -> Self {
                Self(source, PhantomData)
            }
        }

        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $name<T> {}

        impl<T: Element> Flatten for $name<T> {
            fn flatten(&self, into: &mut Vec<(Source, DType)>) {
                into.push((self.0, $dtype));
            }

            fn replace(&self, next: &mut dyn FnMut() -> Source) -> Self {
                Self::new(next())
            }
        }
    )+};
}

references!(Value: T::DTYPE, Variable: DType::Resource);

impl<V: Flatten> Flatten for Vec<V> {
    fn flatten(&self, into: &mut Vec<(Source, DType)>) {
        self.iter().for_each(|values| values.flatten(into));
    }

    fn replace(&self, next: &mut dyn FnMut() -> Source) -> Self {
        self.iter().map(|values| values.replace(next)).collect()
    }
}

impl<V: Flatten, const N: usize> Flatten for [V; N] {
    fn flatten(&self, into: &mut Vec<(Source, DType)>) {
        self.iter().for_each(|values| values.flatten(into));
    }

    fn replace(&self, next: &mut dyn FnMut() -> Source) -> Self {
        self.each_ref().map(|values| values.replace(next))
    }
}

impl Flatten for () {
    fn flatten(&self, _: &mut Vec<(Source, DType)>) {}

    fn replace(&self, _: &mut dyn FnMut() -> Source) -> Self {}
}

macro_rules! tuples {
    ($(($($type:ident $index:tt),+))+) => {$(
        impl<$($type: Flatten),+> Flatten for ($($type,)+) {
            fn flatten(&self, into: &mut Vec<(Source, DType)>) {
                $(self.$index.flatten(into);)+
            }

            fn replace(&self, next: &mut dyn FnMut() -> Source) -> Self {
                ($(self.$index.replace(next),)+)
            }
        }
    )+};
}

tuples! {
    (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
