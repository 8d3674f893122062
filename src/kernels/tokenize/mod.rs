//! The ops of tensorflow-text: normalizers, tokenizers and what prepares their tokens for a model.

use super::base::Registry;

pub fn register(ops: &mut Registry) {
    ops.begin_family("tensorflow-text");
}

#[test]
fn the_feature_lists_its_ops() {
    super::features::TEXT.assert_lists(register);
}
