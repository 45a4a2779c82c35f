use super::*;

fn choices(asked: &OpenOptions, variables: &str) -> Outcome<Choices> {
    let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
    choose(asked, &|name| {
        let pair = pairs.clone().find(|pair| pair.0 == name);
        pair.map(|pair| pair.1.into())
    })
}

/// The value that is chosen for our `setting`, or `-`.
fn translated(asked: &OpenOptions, variables: &str, setting: &str) -> String {
    let options = choices(asked, variables).unwrap().options;
    let settings = options.ignore_env().settings().unwrap();
    let setting = ours(&format!("TAGWIRE_{setting}")).unwrap();
    settings.chosen(setting).unwrap_or("-").into()
}

#[test]
fn each_variable_reaches_our_setting_under_both_prefixes() {
    for (variables, setting, value) in [
        (
            "PSM2_DEVICES=Self;amsh,shmem,udp",
            "DEVICES",
            "self,shm,shm,udp",
        ),
        ("PSM2_MULTIRAIL=1", "HFI1_RAILS", "all"),
        (
            "PSM2_MULTIRAIL=2 PSM2_MULTIRAIL_MAP=1:1,0:1",
            "HFI1_RAILS",
            "1:1,0:1",
        ),
        ("PSM2_MULTIRAIL=0 PSM2_MULTIRAIL_MAP=1:1", "HFI1_RAILS", "-"),
        ("PSM2_RANKS_PER_CONTEXT=4", "HFI1_SHARING", "4"),
        (
            "PSM2_SHAREDCONTEXTS=no PSM2_RANKS_PER_CONTEXT=4",
            "HFI1_SHARING",
            "1",
        ),
        ("PSM2_SHAREDCONTEXTS=1", "HFI1_SHARING", "-"),
        ("PSM2_PKEY=0x8002", "HFI1_PKEY", "32770"),
        ("PSM2_NUM_SEND_BUFFERS=100", "DATAGRAM_BUFFERS", "819200"),
        ("PSM2_KASSIST_MODE=None", "SHM_SINGLE_COPY", "off"),
        ("PSM2_KASSIST_MODE=cma-put", "SHM_SINGLE_COPY", "-"),
        ("PSM2_MQ_RECVREQS_MAX=16", "MAX_OPERATIONS", "-"),
        ("PSM2_NUM_SEND_DESCRIPTORS=16", "MAX_OPERATIONS", "-"),
        ("PSM2_SEND_IMMEDIATE_SIZE=64", "INLINE_LIMIT", "64"),
        ("PSM2_YIELD_SPIN_COUNT=250", "SPIN_TIME", "30us"),
        ("PSM2_TRACEMASK=0x101", "LOG", "debug"),
        ("HFI_UNIT=2", "HFI1_UNIT", "2"),
        ("HFI_UNIT=-1", "HFI1_UNIT", "-"),
        ("HFI_PORT=1", "HFI1_PORT", "1"),
        ("HFI_SL=3", "HFI1_SL", "3"),
    ] {
        for variables in [variables, &variables.replace("PSM2_", "PSM_")] {
            assert_eq!(
                translated(&DEFAULTS, variables, setting),
                value,
                "{variables}"
            );
        }
    }
}

#[test]
fn the_open_timeout_and_the_variables_without_effect_are_noted() {
    let usual = choices(&DEFAULTS, "PSM2_PKEY=2").unwrap();
    assert_eq!(
        (usual.open_timeout, usual.without_effect),
        (Duration::ZERO, vec![])
    );
    let asked = OpenOptions {
        timeout: 5,
        ..DEFAULTS
    };
    let chosen = choices(&asked, "PSM_MEMORY=large").unwrap();
    assert_eq!(
        (chosen.open_timeout.as_nanos(), chosen.without_effect),
        (5, vec!["PSM_MEMORY"])
    );
}

#[test]
fn ours_comes_first_and_the_program_last() {
    let asked = OpenOptions {
        imm_size: 1,
        ..DEFAULTS
    };
    let mut variables = String::new();
    for (more, value) in [
        ("", "1"),
        ("PSM_SEND_IMMEDIATE_SIZE=2 ", "2"),
        ("PSM2_SEND_IMMEDIATE_SIZE=3 ", "3"),
        ("TAGWIRE_INLINE_LIMIT=4", "-"),
    ] {
        variables += more;
        assert_eq!(translated(&asked, &variables, "INLINE_LIMIT"), value);
    }
    assert_eq!(translated(&DEFAULTS, "", "INLINE_LIMIT"), "-");
}

#[test]
fn the_thread_the_close_and_the_cpu_are_chosen() {
    let forcing = OpenOptions {
        affinity: PSM2_EP_OPEN_AFFINITY_FORCE,
        ..DEFAULTS
    };
    let chosen = |asked, variables| {
        let chosen = choices(asked, variables).unwrap();
        (
            chosen.receive_thread,
            chosen.timeouts.close,
            chosen.cpu_turn,
        )
    };
    assert_eq!(chosen(&DEFAULTS, "MPI_LOCALRANKID=3"), (true, None, None));
    assert_eq!(
        chosen(
            &forcing,
            "PSM_RCVTHREAD=0 PSM_CLOSE_TIMEOUT=7 MPI_LOCALRANKID=3"
        ),
        (false, Some(Duration::from_secs(7)), Some(3))
    );
    assert_eq!(chosen(&forcing, "HFI_NO_CPUAFFINITY=1").2, None);
}

#[test]
fn a_bad_value_names_its_variable() {
    for variable in [
        "PSM2_DEVICES=self,smh",
        "PSM_DEVICES=,",
        "PSM2_MULTIRAIL=maybe",
        "PSM_PKEY=0x18001",
        "PSM2_NUM_SEND_BUFFERS=-4",
        "PSM2_CLOSE_TIMEOUT=soon",
        "PSM2_RCVTHREAD=perhaps",
        "PSM2_IB_SERVICE_ID=x",
        "PSM2_PATH_REC=sa",
        "PSM2_CONNECT_TIMEOUT=soon",
        "PSM2_MQ_RNDV_SHM_THRESH=-1",
        "PSM2_MQ_RECVREQS_MAX=many",
        "PSM2_MEMORY=vast",
        "PSM2_KASSIST_MODE=knem",
        "HFI_UNIT=first",
        "HFI_PORT=2",
        "HFI_SL=32",
    ] {
        let failure = format!("{:?}", choices(&DEFAULTS, variable).err().unwrap());
        let (name, _) = variable.split_once('=').unwrap();
        assert!(failure.contains(&format!("{name}=")), "{failure}");
    }
}
