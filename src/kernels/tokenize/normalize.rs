//! The ops that normalize Unicode and fold case, and that map offsets back to the original text.

use std::sync::Arc;

use smallvec::smallvec;

use super::forms::Form;
use super::normalizer::{Change, Normalizer};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{RowRule, TextRule};
use crate::kernels::base::{Args, Context, Kernel, Registry, Setup, kernel, kernel_with_outputs};
use crate::kernels::text::strings::{map, ragged_rows};
use crate::tensor::{DType, Reservation, Tensor};

const WORK_PER_BYTE: usize = 4;

pub fn register(ops: &mut Registry) {
    ops.add("CaseFoldUTF8", 1, |_| normalize(Form::NfkcCasefold)).elementwise();
    ops.add("NormalizeUTF8", 1, |setup| normalize(form(setup)?)).elementwise();
    ops.add("NormalizeUTF8WithOffsetsMap", 1, |setup| normalize_with_offsets(form(setup)?))
        .outputs(&["output", "offsets_map"])
        .keeps_rows_apart(RowRule::EachElement);
    ops.add_plain("FindSourceOffsets", 3, find_source_offsets)
        .keeps_text_rows_apart(TextRule::SourceOffsets);
}

fn form(setup: &Setup) -> Result<Form> {
    let name: &str = setup.get("normalization_form")?;
    Ok(match &*name.to_ascii_uppercase() {
        "NFC" => Form::Nfc,
        "NFD" => Form::Nfd,
        "NFKC" => Form::Nfkc,
        "NFKD" => Form::Nfkd,
        _ => bail!(InvalidArgument, "normalization_form={name:?} is not NFC, NFD, NFKC or NFKD"),
    })
}

fn normalize(form: Form) -> Result<Kernel> {
    kernel(move |args, cx| {
        let mut normalizer = Normalizer::new(cx, form);
        map(cx, &args[0], WORK_PER_BYTE, |text| normalizer.normalize(text, None))
    })
}

/// How one string's normal form differs from the string.
struct OffsetMap {
    changes: Vec<Change>,
    source_len: usize,
    result_len: usize,
    _charge: Reservation,
}

impl OffsetMap {
    /// An offset inside a changed segment maps to the segment's end. `next` is the position of the
    /// first change that the last offset had not passed, which most offsets share with the one before.
    #[inline]
    fn source_of(&self, offset: i64, next: &mut usize) -> usize {
        let Ok(offset) = usize::try_from(offset as i32) else { return 0 };
        let is_passed = |change: &Change| change.result.end <= offset;
        let (before, after) = self.changes.split_at(*next);
        if !before.last().is_none_or(is_passed) || after.first().is_some_and(is_passed) {
            *next = self.changes.partition_point(is_passed);
        }
        match self.changes.get(*next) {
            Some(change) if change.result.start < offset => change.source.end,
            Some(change) => change.source.start - (change.result.start - offset),
            None => self.source_len - self.result_len.saturating_sub(offset),
        }
    }
}

fn normalize_with_offsets(form: Form) -> Result<Kernel> {
    kernel_with_outputs(move |args, cx| {
        let (mut normalizer, mut maps) = (Normalizer::new(cx, form), Vec::new());
        cx.spend(100 * args[0].len())?;
        let normalized = map(cx, &args[0], WORK_PER_BYTE, |text| {
            let mut changes = Vec::new();
            let result = normalizer.normalize(text, Some(&mut changes))?;
            let bytes = size_of::<(Tensor, OffsetMap)>() + size_of_val(&changes[..]);
            let (source_len, result_len) = (text.len(), result.len());
            let map = OffsetMap { changes, source_len, result_len, _charge: cx.reserve(bytes)? };
            maps.push(Tensor::from_opaque(DType::Variant, Arc::new(map)));
            Ok(result)
        })?;
        Ok(smallvec![normalized, Tensor::from_variants(args[0].shape(), maps)?])
    })
}

fn find_source_offsets(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let (maps, offsets) = (&args[0], args[1].as_slice::<i64>()?);
    // tensorflow-text gives no map to an empty row.
    let mut rows = ragged_rows(cx, &args[2], offsets.len())?;
    rows.retain(|row| !row.is_empty());
    let (given, needed) = (maps.len(), rows.len());
    ensure!(given == needed, "there are {given} maps for {needed} rows that have offsets");
    cx.spend(16 * offsets.len() + 50 * needed)?;
    let mut found = cx.allocate(DType::I64, &[offsets.len()])?;
    let sources = found.words_mut::<i64>();
    for (index, row) in rows.into_iter().enumerate() {
        let map = maps.variant(index);
        let map: &OffsetMap = (map.opaque())
            .ok_or_else(|| error!(InvalidArgument, "{} has no offset maps", maps.summary()))?;
        let mut next = 0;
        for (source, &offset) in sources[row.clone()].iter_mut().zip(&offsets[row]) {
            *source = map.source_of(offset, &mut next) as i64;
        }
    }
    Ok(found)
}
