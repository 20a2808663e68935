/// Turns each `async fn name(db: Db)` into the tests `name::sqlite` and `name::postgres`.
///
/// Tests that crash PostgreSQL put `postgres_alone:` first, which is the `Db` method to use.
macro_rules! on_both_databases {
    ($($name:ident),* $(,)?) => {
        on_both_databases!(postgres: $($name),*);
    };
    ($postgres:ident: $($name:ident),* $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn sqlite() {
                super::$name(crate::support::Db::sqlite()).await;
            }

            #[cfg(feature = "outbox-postgres")]
            #[tokio::test]
            #[ignore = "needs the server that .ci/postgres starts"]
            async fn postgres() {
                super::$name(crate::support::Db::$postgres().await).await;
            }
        }
    )*};
}
