//! Opening the databases that earlier releases wrote.
//!
//! Each file in `fixtures/` is a dump of such a database. The dumps are never made again, since
//! every later release must read them as they are.

mod killed;
mod stored;

use crate::support::{Api, Db, sql};

macro_rules! fixture {
    ($name:literal) => {
        Fixture {
            sqlite: include_str!(concat!("fixtures/", $name, ".sqlite.sql")),
            postgres: include_str!(concat!("fixtures/", $name, ".postgres.sql")),
        }
    };
}

const FORMAT_1: Fixture = fixture!("format-1-every-state");
/// Format 1, with the tables and columns of format 2.
const EXTENDED: Fixture = fixture!("format-1-extended");
/// As [`EXTENDED`], with the trigger that stopped the claims of format 1's workers.
const FENCED: Fixture = fixture!("format-1-fenced");
const FORMAT_2: Fixture = fixture!("format-2");

/// The origin of the messages in the dumps.
const ORIGIN: &str = "http://api.invalid";

#[derive(Clone, Copy)]
struct Fixture {
    sqlite: &'static str,
    postgres: &'static str,
}

impl Fixture {
    /// Loads the dump as if it were two minutes old, so that its leases have expired and its keys
    /// have not. Each request goes to `api`, which answers 200.
    async fn load(self, db: &Db, api: &Api) {
        let dump = if db.is_sqlite() { self.sqlite } else { self.postgres };
        db.execute(&dump.replace(ORIGIN, &format!("{}/200", api.origin))).await;

        let newest = "SELECT CAST(max(updated_at) AS TEXT) FROM resilience_outbox";
        let newest: i128 = sql::texts(db, newest).await[0].parse().unwrap();
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i128;
        let shift = async |table: &str, columns: &str| {
            let moved = |column| format!("{column} = {column} + {}", now - 120_000 - newest);
            let assignments = Vec::from_iter(columns.split(' ').map(moved)).join(", ");
            db.execute(&format!("UPDATE {table} SET {assignments}")).await;
        };
        let times = "created_at updated_at not_before due_at lease_until first_try_at";
        shift("resilience_outbox", times).await;
        if sql::has_table(db, "resilience_outbox_destinations").await {
            shift("resilience_outbox", "expires_at").await;
            shift("resilience_outbox_destinations", "updated_at since rest_until").await;
        }
    }
}

/// The formats that the database says it has.
async fn formats(db: &Db) -> Vec<String> {
    sql::texts(db, "SELECT CAST(version AS TEXT) FROM resilience_outbox_format ORDER BY 1").await
}

/// The names of the outbox's tables and indexes.
async fn relations(db: &Db) -> Vec<String> {
    let all = match db.is_sqlite() {
        true => "SELECT name FROM sqlite_schema",
        false => "SELECT CAST(relname AS TEXT) AS name FROM pg_class",
    };
    let own = format!("SELECT name FROM ({all}) AS r WHERE name LIKE 'resilience%' ORDER BY 1");
    sql::texts(db, &own).await
}
