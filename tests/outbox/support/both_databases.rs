/// Turns each `async fn name(db: Db)` into the tests `name::sqlite` and `name::postgres`.
macro_rules! on_both_databases {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn sqlite() {
                super::$name(crate::support::Db::sqlite()).await;
            }

            #[cfg(feature = "outbox-postgres")]
            #[tokio::test]
            #[ignore = "needs the server that .ci/postgres starts"]
            async fn postgres() {
                super::$name(crate::support::Db::postgres().await).await;
            }
        }
    )*};
}
