//! The Lua scripts, and the commands that run them.

use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use redis::Cmd;

macro_rules! script {
    ($($file:literal),*) => {
        LazyLock::new(|| Script::new(concat!(include_str!("prelude.lua"), $(include_str!($file)),*)))
    };
}

pub(crate) static BEAT: LazyLock<Script> = script!("era.lua", "beat.lua");
pub(crate) static QUOTA: LazyLock<Script> = script!("quota.lua");
pub(crate) static TOKEN: LazyLock<Script> = script!("era.lua", "token.lua");

/// `redis::Script` would need the permission `SCRIPT LOAD`, and could not do without `EVALSHA`.
pub(crate) struct Script {
    text: &'static str,
    sha1: String,
}

impl Script {
    fn new(text: &'static str) -> Self {
        Self { text, sha1: hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, text.as_bytes())) }
    }
}

pub(crate) struct Invocation {
    pub(crate) script: &'static Script,
    /// The number of keys, the keys, and the script's own arguments.
    pub(crate) arguments: Vec<Vec<u8>>,
}

impl Invocation {
    pub(crate) fn by_digest(&self) -> Cmd {
        redis::cmd("EVALSHA").arg(&self.script.sha1).arg(&self.arguments).take()
    }

    pub(crate) fn whole(&self) -> Cmd {
        redis::cmd("EVAL").arg(self.script.text).arg(&self.arguments).take()
    }
}
