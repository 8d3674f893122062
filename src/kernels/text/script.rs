//! `UnicodeScript`: which writing system each code point belongs to.

use std::sync::LazyLock;

use regex_syntax::hir::{Class, HirKind};

use crate::kernels::base::Registry;

/// ISO 15924 codes in the order of ICU's numbers. A dash stands for one that has no characters.
const SCRIPTS: &str = "\
    zyyy zinh arab armn beng bopo cher copt cyrl dsrt deva ethi geor goth grek gujr guru hani \
    hang hebr hira knda kana khmr laoo latn mlym mong mymr ogam ital orya runr sinh syrc taml \
    telu thaa thai tibt cans yiii tglg hano buhd tagb brai cprt limb linb osma shaw tale ugar - \
    bugi glag khar sylo talu tfng xpeo bali batk - brah cham - - - - egyp - - - hmng hung - java \
    kali - - lepc lina mand - mero nkoo orkh perm phag phnx plrd - - - - - - vaii - xsux - - \
    cari - lana lyci lydi olck rjng saur sgnw sund - mtei armi avst cakm - kthi mani phli phlp - \
    prti samr tavt - - bamu lisu - sarb bass dupl elba gran - - mend merc narb nbat palm sind \
    wara - - mroo nshu shrd sora takr tang - hluw khoj tirh aghb mahj ahom hatr modi mult pauc \
    sidd adlm bhks marc newa osge - - - gonm soyo zanb dogr gong maka medf rohg sogd sogo elym \
    hmnp nand wcho chrs diak kits yezi cpmn ougr tnsa toto vith kawi nagm - gara gukh krai onao \
    sunu todr tutg";
const UNKNOWN: i32 = 103;
const INVALID: i32 = -1;

/// The first and last code point of each run, and its script, in order.
static RUNS: LazyLock<Vec<[i32; 3]>> = LazyLock::new(|| {
    let mut runs = Vec::new();
    for (number, code) in (0..).zip(SCRIPTS.split(' ')).filter(|(_, code)| *code != "-") {
        let parsed = regex_syntax::parse(&format!(r"\p{{sc={code}}}")).map(|hir| hir.into_kind());
        if let Ok(HirKind::Class(Class::Unicode(class))) = parsed {
            runs.extend(class.iter().map(|run| [run.start() as i32, run.end() as i32, number]));
        }
    }
    runs.sort_unstable();
    runs
});

pub fn register(ops: &mut Registry) {
    ops.add_plain("UnicodeScript", 1, |args, cx| {
        cx.spend(16 * args[0].len())?;
        cx.collect(args[0].shape(), args[0].as_slice()?.iter().copied().map(script))
    })
    .elementwise();
}

pub fn script(point: i32) -> i32 {
    match RUNS.get(RUNS.partition_point(|&[_, last, _]| last < point)) {
        _ if point as u32 > char::MAX as u32 => INVALID,
        Some(&[first, _, script]) if first <= point => script,
        _ => UNKNOWN,
    }
}
