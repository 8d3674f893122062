//! Ops that hash strings.

use std::num::Wrapping;

use siphasher::sip::SipHasher24;

use super::farm::{fingerprint, load};
use super::strings::{map, read, scalar};
use crate::error::{Result, bail, ensure};
use crate::graph::RowRule;
use crate::kernels::base::{Args, Context, Kernel, Registry, Setup, kernel};
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("StringToHashBucket", 1, |setup| buckets(setup, murmur)).elementwise();
    ops.add("StringToHashBucketFast", 1, |setup| buckets(setup, fingerprint)).elementwise();
    ops.add("StringToHashBucketStrong", 1, |setup| {
        let hasher = keyed_hasher(&setup.get::<Vec<i64>>("key")?)?;
        buckets(setup, move |text| hasher.hash(text))
    })
    .elementwise();
    ops.add_plain("Fingerprint", 2, fingerprint_rows).keeps_rows_apart(RowRule::BATCH);
}

pub fn keyed_hasher(key: &[i64]) -> Result<SipHasher24> {
    let &[first, second] = key else { bail!(InvalidArgument, "the key must be two integers") };
    Ok(SipHasher24::new_with_keys(first as u64, second as u64))
}

fn buckets(setup: &Setup, hash: impl Fn(&[u8]) -> u64 + Send + Sync + 'static) -> Result<Kernel> {
    let count = setup.get::<usize>("num_buckets")? as u64;
    ensure!(count > 0, "there must be at least one bucket");
    kernel(move |args, cx| map(cx, &args[0], 1, |text| Ok((hash(text) % count) as i64)))
}

/// TensorFlow's way to make one hash of two.
pub fn combine_hashes(first: u64, second: u64) -> u64 {
    let terms = [second, 0x9e37_79b9_7f4a_7800, first << 10, first >> 4];
    first ^ terms.into_iter().fold(0, u64::wrapping_add)
}

/// MurmurHash64A with TensorFlow's seed.
pub fn murmur(bytes: &[u8]) -> u64 {
    let factor = Wrapping(0xc6a4_a793_5bd1_e995);
    let fold = |word: Wrapping<u64>| word ^ (word >> 47);
    let start = Wrapping(0xde_cafc_affe) ^ (Wrapping(bytes.len() as u64) * factor);
    let hash = bytes.chunks(8).fold(start, |hash, chunk| match chunk.len() {
        8 => (hash ^ (fold(load(chunk) * factor) * factor)) * factor,
        _ => (hash ^ load(chunk)) * factor,
    });
    fold(fold(hash) * factor).0
}

fn fingerprint_rows(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let data = &args[0];
    ensure!(scalar(&args[1])? == b"farmhash64", "the only method is \"farmhash64\"");
    let Some(&rows) = data.shape().first() else { bail!(InvalidArgument, "the data is a scalar") };
    let hashes: Vec<u8>;
    let bytes = if data.dtype() == DType::String {
        hashes =
            read(cx, data, 1)?.iter().flat_map(|text| fingerprint(text).to_le_bytes()).collect();
        // A row of one string is not hashed a second time.
        if data.len() == rows {
            return cx.collect(&[rows, 8], hashes);
        }
        &hashes
    } else {
        data.raw()?
    };
    cx.spend(bytes.len())?;
    let width = bytes.len() / rows.max(1);
    let row = |row: usize| fingerprint(&bytes[row * width..][..width]).to_le_bytes();
    cx.collect(&[rows, 8], (0..rows).flat_map(row))
}
