//! What can be tested without the library. The rest runs over Soft-RoCE, in `make cards`.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn only_a_success_with_an_immediate_is_a_message(
        words: [u32; 12],
        status in prop_oneof![Just(0), 0..24u32, any::<u32>()],
        opcode in prop_oneof![0..3u32, 128..130u32, any::<u32>()],
    ) {
        let mut entry: ibv_wc = zerocopy::transmute!(words);
        (entry.status, entry.opcode) = (status, opcode);
        match parse_completion(&entry).outcome {
            Outcome::Sent => prop_assert!(status == 0 && opcode < 128),
            Outcome::Received { len, .. } => {
                prop_assert_eq!((status, opcode, words[9] & 2, len), (0, 128, 2, words[5]));
            }
            Outcome::Failed(syndrome) => {
                prop_assert!(status != 0 || opcode >= 128);
                prop_assert_eq!(syndrome.code == 0x15, status == 12);
            }
        }
    }
}
